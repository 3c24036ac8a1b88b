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
  core: rnn
  hidden_size: 128
  encoder_size: 32
  memory_bias: 1.0
  symmetric: true
stop:
  iterations: 6000
  minutes: null
curriculum:
  first_size: 6
  iterations: 2400
checkpoint_every: 100
ppo:
  anneal_iterations: 6000
  trials: 128
  trial_steps: 160
  sequence_length: null
  epochs: 1
  minibatches: 4
  learning_rate: 0.004
  recurrent_share: 0.1
  entropy: 0.025
  final_share: 0.01
  gamma: 0.985
  gae_lambda: 0.95
  clip: 0.2
  value_weight: 0.5
  max_gradient_norm: 0.5
