# A small encoder and a GRU, sized for a CPU. The other PPO presets for Procgen start from this.
# With a lower discount, the agent settles for running blindly to the right.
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
  epochs: 2
  minibatches: 16
  learning_rate: 0.0007
  entropy: 0.015
  final_share: 0.05
  reward_scale: 0.3
  gamma: 0.998
  gae_lambda: 0.9
  anneal_iterations: 500
checkpoint_every: 25
stop:
  iterations: 300
