preset: coinrun-ppo-rnn
env:
  game: heist
