"""The spiking attractor network that learns to count."""
