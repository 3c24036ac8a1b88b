# A small agent on a small maze, for `rayexp demo`.
method: ppo
env:
  size: 8
model:
  core: gru
  hidden_size: 64
  encoder_size: 32
  symmetric: true
ppo:
  trial_steps: 160
  learning_rate: 0.01
  anneal_iterations: 500
checkpoint_every: 50
stop:
  iterations: 500
