"""The counterfactual memories of Algorithm 6, and their controls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis.canonical import Basis, Matrix, Moments, canonical


def canonical_basis(
    states: NDArray[Any], fields: NDArray[Any], components: tuple[int, int]
) -> Basis:
    """All of the states' principal components, turned so that the best aligned come first."""
    rows = np.arange(len(states))
    neural = Moments.of(states, rows).whitening(components[0])
    behavior = Moments.of(fields, rows).whitening(components[1])
    return neural.rotated(canonical(neural.project(states), behavior.project(fields))[1])


def edited(
    states: NDArray[Any], basis: Basis, modes: int, random: np.random.Generator
) -> dict[str, Matrix]:
    """`states` with only `modes` coordinates kept, or only those replaced by noise.

    The coordinates are the top modes, or for each state a random subspace of the same rank. Noise
    has the unit variance of the variates. What lies outside the basis goes with the other modes.
    """
    variates = basis.project(states)
    noise = random.standard_normal(variates.shape)
    difference = variates - noise
    top = difference * (np.arange(basis.rank) < modes)
    frames = np.linalg.qr(random.standard_normal((len(states), basis.rank, modes))).Q
    anywhere = np.einsum("sik,sjk,sj->si", frames, frames, difference, optimize=True)
    memories = {}
    for name, part in ("top", top), ("random", anywhere):
        memories[f"keep_{name}"] = (noise + part) @ basis.backward + basis.mean
        memories[f"remove_{name}"] = states - part @ basis.backward
    return memories
