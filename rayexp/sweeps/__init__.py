"""Sweeps over the settings of policies and attractor networks."""
