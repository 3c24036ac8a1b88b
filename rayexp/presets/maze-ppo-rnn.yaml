# A plain RNN keeps a memory only near the identity, so it starts there and leaves it slowly.
# On the standard maze alone it settles for following walls; smaller mazes teach it to remember.
method: ppo
model:
  core: rnn
  hidden_size: 128
  encoder_size: 32
  memory_bias: 1
  symmetric: true
curriculum:
  first_size: 6
  iterations: 2400
ppo:
  trial_steps: 160
  learning_rate: 0.004
  recurrent_share: 0.1
  entropy: 0.025
  anneal_iterations: 6000
stop:
  iterations: 6000
