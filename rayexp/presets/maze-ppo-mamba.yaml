# One Mamba layer on the standard maze. Tied weights learn from fewer steps.
method: ppo
model:
  core: mamba
  hidden_size: 64
  encoder_size: 32
  symmetric: true
ppo:
  learning_rate: 0.008
  anneal_iterations: 2500
stop:
  iterations: 2500
