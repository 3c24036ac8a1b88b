preset: coinrun-ppo-mamba
env:
  game: jumper
ppo:
  anneal_iterations: 400
stop:
  iterations: 400
