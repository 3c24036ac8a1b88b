# The paper's scale. Choose env.game and model.core.
method: es
device: cuda
workers: 8
env:
  game: jumper
model:
  core: gru
  hidden_size: 256
  vision: impala
  encoder_size: 256
es:
  population: 1024
  trials: 4
  trial_steps: 512
  episodes: 3
  sigma: 0.02
  learning_rate: 0.005
  anneal_iterations: 2000
stop:
  iterations: 2000
