preset: coinrun-ppo-rnn
env:
  game: jumper
