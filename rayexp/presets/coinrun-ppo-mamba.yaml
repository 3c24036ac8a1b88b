preset: coinrun-ppo-gru
model:
  core: mamba
  hidden_size: 32
