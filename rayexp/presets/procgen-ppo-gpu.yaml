# The paper's scale, with the settings of Procgen's baselines. Choose env.game and model.core.
method: ppo
device: cuda
workers: 8
env:
  game: jumper
model:
  core: gru
  hidden_size: 256
  vision: impala
  encoder_size: 256
ppo:
  trials: 64
  trial_steps: 256
  episodes: 3
  sequence_length: 128
  epochs: 3
  minibatches: 8
  learning_rate: 0.0005
  entropy: 0.01
  final_share: 1
  reward_scale: 0.3
  gamma: 0.999
stop:
  iterations: 2000
