# A small encoder and a GRU, sized for a CPU. The other PPO presets for Procgen start from this.
method: ppo
env:
  game: coinrun
model:
  core: gru
  hidden_size: 128
  encoder_size: 128
ppo:
  trials: 32
  trial_steps: 256
  sequence_length: 32
  minibatches: 16
  learning_rate: 0.001
  entropy: 0.01
  final_share: 0.05
  gamma: 0.99
  gae_lambda: 0.9
  anneal_iterations: 500
checkpoint_every: 25
stop:
  iterations: 500
