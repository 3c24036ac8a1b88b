# Local wiring round a ring, bumps that hold with no cue, and a free run with the gate closed.
# These are the defaults of every setting.
protocol: attractor
network:
  topology: ring
