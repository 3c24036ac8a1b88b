seed: 0
workers: 0
device: cpu
env:
  size: 10
  wall_density: 0.3
  timeout: 300
  feedback: true
method: es
model:
  core: gru
  hidden_size: 32
  encoder_size: 0
  memory_bias: 0.0
  symmetric: true
stop:
  iterations: 5500
  minutes: null
curriculum:
  first_size: 6
  iterations: 2800
checkpoint_every: 100
es:
  anneal_iterations: 5500
  population: 512
  trials: 16
  trial_steps: 240
  episodes: 8
  patience: 40
  fitness: adaptation
  sigma: 0.1
  sigma_final_share: 0.5
  learning_rate: 0.03
  final_share: 0.1
  fixed_point: true
