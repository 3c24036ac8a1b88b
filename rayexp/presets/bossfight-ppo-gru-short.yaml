# A few minutes of training, and a small test.
preset: coinrun-ppo-gru
env:
  game: bossfight
model:
  hidden_size: 64
  encoder_size: 64
ppo:
  anneal_iterations: 60
scoring:
  levels: 200
  episodes: 2
  validation_levels: 8
stop:
  iterations: 50
