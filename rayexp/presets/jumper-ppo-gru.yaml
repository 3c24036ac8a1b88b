preset: coinrun-ppo-gru
env:
  game: jumper
ppo:
  epochs: 1
  learning_rate: 0.001
  entropy: 0.01
  reward_scale: 0.1
  gamma: 0.99
stop:
  iterations: 500
