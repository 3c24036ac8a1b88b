preset: coinrun-es-gru
model:
  core: rnn
