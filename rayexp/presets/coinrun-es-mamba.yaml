preset: coinrun-es-gru
model:
  core: mamba
  hidden_size: 16
