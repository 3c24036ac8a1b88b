method: ppo
model:
  core: gru
  hidden_size: 128
stop:
  iterations: 1000
