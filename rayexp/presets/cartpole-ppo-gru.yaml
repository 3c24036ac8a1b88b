# A Gymnasium task with discrete actions, from few steps. Any other is one env.id away.
method: ppo
env:
  id: rayexp/CartPoleNoVel-v0
  memory: cleared
model:
  core: gru
  hidden_size: 64
ppo:
  trials: 2
  trial_steps: 512
  sequence_length: 16
  epochs: 10
  minibatches: 4
  learning_rate: 0.003
  entropy: 0.001
  final_share: 0.05
  reward_scale: 0.05
  gamma: 0.99
  anneal_iterations: 48
scoring:
  levels: 100
  episodes: 1
  validation_levels: 16
checkpoint_every: 8
stop:
  iterations: 48
