# The paper's scale and its Algorithm 1, with free weights. Choose model.core.
method: es
device: cuda
workers: 8
model:
  core: gru
  hidden_size: 256
es:
  population: 4096
  trial_steps: 1000
  episodes: null
  patience: null
  fitness: last_episode
  learning_rate: 0.01
  anneal_iterations: 5000
stop:
  iterations: 5000
