preset: coinrun-es-gru
env:
  game: heist
