"""Find loops in recorded states. These are made up: place cells of an animal that runs laps."""

import numpy as np

import rayexp

random = np.random.default_rng(0)
periods, axes = random.integers(10, 30, 300), random.uniform(0.2, 1, (300, 2, 2)) * [[1], [-1]]
angles = 2 * np.pi * np.arange(200) / periods[:, None]
signs = random.choice([-1, 1], (300, 1, 2))
positions = signs * (np.stack([1 - np.cos(angles), np.sin(angles)], -1) @ axes)
centres = random.uniform(-2, 2, (40, 2))
rates = np.exp(-((positions[:, :, None] - centres) ** 2).sum(-1))
np.savez("laps.npz", states=rates + random.normal(0, 0.01, rates.shape), positions=positions)

found = rayexp.analyze("laps.npz")
print(found["loops"].loop, found["alignment"].mean_held_out)
