preset: coinrun-es-rnn
env:
  game: heist
