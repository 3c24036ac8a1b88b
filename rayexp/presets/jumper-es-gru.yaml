preset: coinrun-es-gru
env:
  game: jumper
