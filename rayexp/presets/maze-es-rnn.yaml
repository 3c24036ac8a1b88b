# ES learns far faster with fewer values to search, so this RNN is narrow and its weights are tied.
method: es
model:
  core: rnn
  hidden_size: 64
  symmetric: true
es:
  population: 512
  trial_steps: 240
  anneal_iterations: 1000
stop:
  iterations: 1000
