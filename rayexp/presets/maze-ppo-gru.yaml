# An unconstrained GRU on the standard maze.
method: ppo
model:
  core: gru
  hidden_size: 128
ppo:
  anneal_iterations: 4000
stop:
  iterations: 4000
