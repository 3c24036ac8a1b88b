preset: coinrun-ppo-gru
model:
  core: rnn
