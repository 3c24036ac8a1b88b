# What job.sh trains.
preset: maze-es-gru
workers: 2
env:
  size: 5
es:
  population: 64
  trial_steps: 80
stop:
  iterations: 50
