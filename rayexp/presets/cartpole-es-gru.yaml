# ES on a Gymnasium task. Any other is one env.id away.
method: es
env:
  id: rayexp/CartPoleNoVel-v0
  memory: cleared
model:
  core: gru
  hidden_size: 16
es:
  population: 64
  trials: 1
  trial_steps: 500
  episodes: 1
  sigma: 0.1
  learning_rate: 0.03
  anneal_iterations: 150
scoring:
  levels: 100
  episodes: 1
  validation_levels: 16
checkpoint_every: 25
stop:
  iterations: 150
