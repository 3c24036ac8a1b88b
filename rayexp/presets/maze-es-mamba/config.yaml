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
  core: mamba
  hidden_size: 16
  encoder_size: 0
  memory_bias: 0.0
  symmetric: true
stop:
  iterations: 600
  minutes: null
curriculum:
  first_size: null
  iterations: 1000
checkpoint_every: 50
es:
  anneal_iterations: 600
  population: 512
  trials: 16
  trial_steps: 240
  episodes: 4
  patience: 60
  fitness: adaptation
  sigma: 0.05
  sigma_final_share: 0.5
  learning_rate: 0.02
  final_share: 0.1
  fixed_point: true
