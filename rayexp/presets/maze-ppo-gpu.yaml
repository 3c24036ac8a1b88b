# The paper's scale, with free weights. Choose model.core.
method: ppo
device: cuda
workers: 8
model:
  core: gru
  hidden_size: 256
ppo:
  trials: 1024
  minibatches: 8
  learning_rate: 0.002
  anneal_iterations: 4000
stop:
  iterations: 4000
