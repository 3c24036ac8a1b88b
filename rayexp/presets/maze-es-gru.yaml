method: es
model:
  core: gru
  hidden_size: 32
  symmetric: true
es:
  anneal_iterations: 1000
stop:
  iterations: 1000
