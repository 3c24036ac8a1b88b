preset: coinrun-ppo-mamba
env:
  game: heist
