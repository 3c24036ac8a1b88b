# ES learns far faster with fewer values to search, so this Mamba is narrow and its weights are tied.
method: es
model:
  core: mamba
  hidden_size: 16
  symmetric: true
es:
  population: 512
  trial_steps: 240
  anneal_iterations: 600
stop:
  iterations: 600
