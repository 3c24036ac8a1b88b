# ES learns far faster with fewer values to search, so this GRU is narrow and its weights are tied.
# Smaller mazes, and more episodes in a trial, teach it to shorten its path.
method: es
model:
  core: gru
  hidden_size: 32
  symmetric: true
curriculum:
  first_size: 6
  iterations: 2800
es:
  population: 512
  trial_steps: 240
  episodes: 8
  patience: 40
  sigma: 0.1
  learning_rate: 0.03
  anneal_iterations: 5500
stop:
  iterations: 5500
