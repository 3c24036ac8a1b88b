"""The dynamical systems: cores, the policy, and the loop that joins it to an environment."""
