preset: coinrun-es-mamba
env:
  game: heist
