# ES learns far faster with fewer values to search, so this GRU is narrow and its weights are tied.
method: es
model:
  core: gru
  hidden_size: 64
  symmetric: true
es:
  population: 512
  trial_steps: 240
  anneal_iterations: 3000
stop:
  iterations: 3000
