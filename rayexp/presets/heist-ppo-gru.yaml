preset: coinrun-ppo-gru
env:
  game: heist
