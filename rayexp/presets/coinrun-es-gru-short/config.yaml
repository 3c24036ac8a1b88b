seed: 0
workers: 0
device: cpu
env:
  game: coinrun
  mode: easy
  timeout: null
  feedback: true
method: es
model:
  core: gru
  hidden_size: 32
  vision: small
  encoder_size: 32
  memory_bias: 0.0
stop:
  iterations: 50
  minutes: null
checkpoint_every: 25
es:
  anneal_iterations: 60
  population: 64
  trials: 2
  trial_steps: 160
  episodes: 2
  sigma: 0.03
  sigma_final_share: 0.5
  learning_rate: 0.01
  final_share: 0.1
  fixed_point: true
scoring:
  levels: 200
  episodes: 2
  validation_levels: 8
