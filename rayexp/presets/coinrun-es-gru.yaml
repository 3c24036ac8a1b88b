# ES, sized for a CPU. The other ES presets for Procgen start from this.
method: es
env:
  game: coinrun
model:
  core: gru
  hidden_size: 32
  encoder_size: 32
es:
  population: 64
  trials: 2
  trial_steps: 160
  episodes: 2
  sigma: 0.03
  learning_rate: 0.01
  anneal_iterations: 500
checkpoint_every: 25
stop:
  iterations: 500
