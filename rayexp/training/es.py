"""OpenAI's evolution strategy (Salimans et al., 2017): mirrored noise, centred ranks and Adam.

A mirrored pair is described by one seed, an offset into a table of noise that every process
builds for itself. Nothing here knows about environments or workers.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from rayexp.custom_models.kernels.threads import THREADS, parallel_map

Floats = NDArray[np.float32]
Seeds = NDArray[np.int64]
Fitness = NDArray[np.float64]  # [pairs, 2]: with the noise added, then subtracted

_OFFSETS = 2**23


class Noise:
    """Standard normal vectors of `size` values, one for each seed."""

    def __init__(self, size: int, run_seed: int, device: str = "cpu") -> None:
        table = np.random.default_rng([run_seed, 0]).standard_normal(_OFFSETS + size, np.float32)
        self._vectors = torch.from_numpy(table).to(device).unfold(0, size, 1)
        self._table, self._run_seed = table, run_seed

    def seeds(self, generation: int, pairs: int) -> Seeds:
        return np.random.default_rng([self._run_seed, 1, generation]).choice(_OFFSETS, pairs, False)

    def members(self, mean: Tensor, sigma: float, seeds: Seeds) -> Tensor:
        """`[2 * pairs, size]`, each member beside its mirror."""
        members = mean.new_empty(len(seeds), 2, len(mean))
        for pair, seed in zip(members, seeds, strict=True):
            for member, scale in zip(pair, (sigma, -sigma), strict=True):
                torch.add(mean, self._vectors[seed], alpha=scale, out=member)
        return members.flatten(0, 1)

    def gradient(self, sigma: float, seeds: Seeds, fitness: Fitness) -> Tensor:
        """The estimated gradient of ranked fitness, summed in an order that never varies."""
        ranks = centered_ranks(advantages(fitness).ravel()).reshape(-1, 2)
        total = torch.zeros(size := self._vectors.shape[1])
        weights = (ranks[:, 0] - ranks[:, 1]).astype(np.float32)
        width = -(-size // (THREADS if size * len(seeds) > 2**22 else 1))

        def add(first: int) -> None:
            _add_weighted(total.numpy()[first : first + width], self._table, seeds + first, weights)

        parallel_map(add, range(0, size, width))
        return total / (fitness.size * sigma)


@njit(cache=True, nogil=True, fastmath={"contract"})
def _add_weighted(total: Floats, table: Floats, seeds: Seeds, weights: Floats) -> None:
    """Four vectors at a time, since waiting for memory is most of the cost."""
    size, fours = len(total), len(seeds) // 4 * 4
    for n in range(0, fours, 4):
        a, b, c, d = (
            table[seeds[n] :],
            table[seeds[n + 1] :],
            table[seeds[n + 2] :],
            table[seeds[n + 3] :],
        )
        u, v, w, x = weights[n], weights[n + 1], weights[n + 2], weights[n + 3]
        for k in range(size):
            total[k] = total[k] + u * a[k] + v * b[k] + w * c[k] + x * d[k]
    for n in range(fours, len(seeds)):
        total += weights[n] * table[seeds[n] : seeds[n] + size]


class Adam:
    """Torch's, to maximise one vector. Its own class takes two seconds to import a compiler."""

    def __init__(self, mean: Tensor, saved: Mapping[str, Tensor]) -> None:
        moments = {name: torch.zeros_like(mean) for name in ("0.exp_avg", "0.exp_avg_sq")}
        self._mean, self.state = mean, {**moments, "0.step": torch.zeros(())}
        self.state |= {name: tensor.clone() for name, tensor in saved.items()}

    def step(self, gradient: Tensor, rate: float) -> None:
        first, second, steps = ([tensor] for tensor in self.state.values())
        options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
        options |= {"lr": rate, "amsgrad": False, "maximize": True}
        adam([self._mean], [gradient], first, second, [], steps, **options)


def advantages(fitness: Fitness) -> Fitness:
    """Each member's lead over its mirror, which cancels the luck of the pair's own levels."""
    mirror = fitness[:, ::-1]
    return fitness - np.where(np.isnan(mirror), -np.inf, mirror)


def centered_ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Ranks scaled to [-1/2, 1/2]. Ties share their mean rank, and NaN ranks lowest."""
    if np.isnan(values).all():
        raise FloatingPointError(
            "Every member's fitness is NaN. Lower es.sigma or es.learning_rate."
        )
    ordered = np.where(np.isnan(values), -np.inf, values)
    _, groups, ties = np.unique(ordered, return_inverse=True, return_counts=True)
    return (ties.cumsum() - (ties + 1) / 2)[groups] / (len(values) - 1) - 0.5
