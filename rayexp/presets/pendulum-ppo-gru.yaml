# A Gymnasium task with continuous actions.
preset: cartpole-ppo-gru
env:
  id: Pendulum-v1
model:
  encoder_size: 64
ppo:
  trials: 32
  trial_steps: 200
  sequence_length: 20
  minibatches: 8
  learning_rate: 0.002
  reward_scale: 0.01
  gamma: 0.95
  anneal_iterations: 64
stop:
  iterations: 64
