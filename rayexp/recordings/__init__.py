"""The analysis of recorded hidden states, with no model."""
