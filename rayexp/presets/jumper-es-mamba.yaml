preset: coinrun-es-mamba
env:
  game: jumper
