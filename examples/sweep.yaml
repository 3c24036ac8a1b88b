# Which core learns a small maze sooner under PPO?    rayexp sweep examples/sweep.yaml
preset: demo
env.size: 5
stop.iterations: 30

model.core: grid_search(gru, lstm)
seeds: 2
metric: final_spl
