seed: 0
workers: null
device: cpu
env:
  size: 10
  wall_density: 0.3
  timeout: 300
  feedback: true
method: ppo
model:
  core: gru
  hidden_size: 128
  encoder_size: 0
  memory_bias: 0.0
  symmetric: false
stop:
  iterations: 4000
  minutes: null
checkpoint_every: 100
ppo:
  anneal_iterations: 4000
  trials: 128
  trial_steps: 256
  sequence_length: null
  epochs: 1
  minibatches: 4
  learning_rate: 0.005
  entropy: 0.03
  final_share: 0.01
  gamma: 0.985
  gae_lambda: 0.95
  clip: 0.2
  value_weight: 0.5
  max_gradient_norm: 0.5
