seed: 0
workers: 0
device: cpu
env:
  game: bossfight
  mode: easy
  timeout: null
  feedback: true
method: ppo
model:
  core: gru
  hidden_size: 64
  vision: small
  encoder_size: 64
  memory_bias: 0.0
stop:
  iterations: 50
  minutes: null
checkpoint_every: 25
ppo:
  anneal_iterations: 60
  trials: 32
  trial_steps: 256
  episodes: 2
  sequence_length: 32
  epochs: 2
  minibatches: 16
  learning_rate: 0.0007
  recurrent_share: 1.0
  entropy: 0.015
  final_share: 0.05
  reward_scale: 0.3
  gamma: 0.998
  gae_lambda: 0.9
  clip: 0.2
  value_weight: 0.5
  max_gradient_norm: 0.5
scoring:
  levels: 200
  episodes: 2
  validation_levels: 8
