"""Principal components and canonical correlations (Algorithm 4), by closed forms."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.linalg import eigh

from rayexp.custom_models.loop import Integers

Matrix = NDArray[np.float64]

_SMALL = 1024  # columns
_CHUNK = 2048  # rows taken to double precision at a time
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
        return project(data, self)[0]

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
        for _, chunk in _chunks(data, rows, origin):
            first += chunk.sum(0)
            second += chunk.T @ chunk
        return cls(origin, len(rows), first, second, float(np.finfo(data.dtype).eps))

    def joined(self, other: "Moments") -> "Moments":
        sums = self.rows + other.rows, self.first + other.first, self.second + other.second
        return Moments(self.origin, *sums, self.eps)

    def whitening(self, components: int) -> Basis:
        """The leading principal components, without those that are only rounding."""
        shift, size = self.first / self.rows, len(self.origin)
        covariance = self.second / self.rows - np.outer(shift, shift)
        # SciPy can stop at the leading ones, but its threads then compete with NumPy's.
        if size > max(_SMALL, components):
            variances, axes = eigh(covariance, subset_by_index=(size - components, size - 1))
        else:
            variances, axes = np.linalg.eigh(covariance)
        leading, mean = slice(None, -components - 1, -1), self.origin + shift
        variances, axes = variances[leading], axes[:, leading]
        rounding = self.eps**2 * ((mean**2 + covariance.diagonal()) @ axes**2)
        real = variances > np.maximum(4 * rounding, _RESOLVED * (variances[0] + shift @ shift))
        spread, axes = np.sqrt(variances[real]), axes[:, real]
        return Basis(mean, axes / spread, (axes * spread).T)


def project(data: NDArray[Any], *bases: Basis) -> list[Matrix]:
    """The coordinates of `data` in each of `bases`, from one pass over it."""
    origin, forward = bases[0].mean, np.hstack([basis.forward for basis in bases])
    scores = np.empty((len(data), forward.shape[1]))
    for rows, chunk in _chunks(data, np.arange(len(data)), origin):
        np.matmul(chunk, forward, out=scores[rows])
    scores += np.concatenate([(origin - basis.mean) @ basis.forward for basis in bases])
    return np.split(scores, np.cumsum([basis.rank for basis in bases[:-1]]), 1)


def canonical(x: Matrix, y: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """For whitened `x` and `y`: their correlations, and the whole rotation of each to its modes."""
    left, correlations, right = np.linalg.svd(x.T @ y / len(x))
    return correlations.clip(max=1), left, right.T


def _chunks(data: NDArray[Any], rows: Integers, origin: Matrix) -> Iterator[tuple[slice, Matrix]]:
    """Each part of `rows`, about `origin`. The next part overwrites it."""
    buffer = np.empty((min(_CHUNK, len(rows)), data.shape[1]))
    for first in range(0, len(rows), _CHUNK):
        part = slice(first, first + _CHUNK)
        yield part, _centre(data, rows[part], origin, buffer[: len(rows[part])])


@njit(cache=True, nogil=True)
def _centre(data: NDArray[Any], rows: Integers, origin: Matrix, out: Matrix) -> Matrix:
    for i, row in enumerate(rows):
        for j in range(len(origin)):
            out[i, j] = data[row, j] - origin[j]
    return out
