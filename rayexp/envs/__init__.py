"""Environments, each stepping a whole batch of trials at once."""
