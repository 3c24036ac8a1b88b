"""Measurements of dynamics, and their figures."""
