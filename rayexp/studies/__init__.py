"""Measurements of a trained policy on its task."""
