"""Policies that were trained elsewhere, as modules with a step function."""
