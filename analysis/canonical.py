"""Principal components and canonical correlations (Algorithm 4), by closed forms."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from rayexp.custom_models.loop import Integers

Matrix = NDArray[np.float64]

_CHUNK = 2**19  # values taken to double precision at a time
_RESOLVED = 1e-13  # a variance below this share of the largest is the eigensolver's rounding


class Basis(NamedTuple):
    """Coordinates that are uncorrelated, with unit variance, on the rows they were fitted to.

    `(x - mean) @ forward` gives them, and `z @ backward + mean` goes back.
    """

    mean: Matrix
    forward: Matrix
    backward: Matrix

    @property
    def rank(self) -> int:
        return len(self.backward)

    def project(self, data: NDArray[Any]) -> Matrix:
        chunks = _chunks(data, np.arange(len(data)), self.mean)
        return np.concatenate([chunk @ self.forward for chunk in chunks])

    def rotated(self, rotation: Matrix) -> "Basis":
        return Basis(self.mean, self.forward @ rotation, rotation.T @ self.backward)


class Moments(NamedTuple):
    """Sums over some rows, taken about `origin`."""

    origin: Matrix
    rows: int
    first: Matrix
    second: Matrix
    eps: float

    @classmethod
    def of(cls, data: NDArray[Any], rows: Integers) -> "Moments":
        origin, size = data[0].astype(np.float64), data.shape[1]
        first, second = np.zeros(size), np.zeros((size, size))
        for chunk in _chunks(data, rows, origin):
            first += chunk.sum(0)
            second += chunk.T @ chunk
        eps = np.finfo(data.dtype if data.dtype.kind == "f" else float).eps
        return cls(origin, len(rows), first, second, float(eps))

    def joined(self, other: "Moments") -> "Moments":
        sums = self.rows + other.rows, self.first + other.first, self.second + other.second
        return Moments(self.origin, *sums, self.eps)

    def whitening(self, components: int) -> Basis:
        """The leading principal components, without those that are only rounding."""
        shift, size = self.first / self.rows, len(self.origin)
        covariance = self.second / self.rows - np.outer(shift, shift)
        variances, axes = eigh(covariance, subset_by_index=(max(size - components, 0), size - 1))
        variances, axes, mean = variances[::-1], axes[:, ::-1], self.origin + shift
        rounding = self.eps**2 * ((mean**2 + covariance.diagonal()) @ axes**2)
        real = variances > np.maximum(4 * rounding, _RESOLVED * (variances[0] + shift @ shift))
        spread, axes = np.sqrt(variances[real]), axes[:, real]
        return Basis(mean, axes / spread, (axes * spread).T)


def canonical(x: Matrix, y: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """For whitened `x` and `y`: their correlations, and the whole rotation of each to its modes."""
    left, correlations, right = np.linalg.svd(x.T @ y / len(x))
    return correlations.clip(max=1), left, right.T


def _chunks(data: NDArray[Any], rows: Integers, origin: Matrix) -> Iterator[Matrix]:
    size = max(_CHUNK // data.shape[1], 1024)
    return (data[rows[first : first + size]] - origin for first in range(0, len(rows), size))
