"""Figures, each drawn from saved arrays alone. They need no display, and touch no global state."""
