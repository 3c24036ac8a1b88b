# A few minutes of training, and a small test.
preset: coinrun-es-gru
es:
  anneal_iterations: 60
scoring:
  levels: 200
  episodes: 2
  validation_levels: 8
stop:
  iterations: 50
