preset: coinrun-es-rnn
env:
  game: jumper
