preset: coinrun-ppo-gru
env:
  game: jumper
