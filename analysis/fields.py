"""Behavioural potential fields (Algorithm 3), with a top intensity of 1 and a base of 0."""

from collections.abc import Sequence

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

from rayexp.custom_models.kernels.threads import THREADS, parallel_map
from rayexp.custom_models.kernels.vectors import LANES

Field = NDArray[np.float32]

MAX_CELLS = 2**24
MAX_NORM = 16


def potential_field(
    path: ArrayLike, shape: tuple[int, int] = (21, 21), radius: float = 15.0, norm: float = 2
) -> Field:
    """A grid that is 1 on `path` and falls linearly to 0 at `radius` from its nearest point.

    `path` is `[length, 2]`: rows and columns of the grid, which may be fractions or lie outside
    it. Distance is the `norm`-norm.
    """
    points = np.asarray(path, np.float32)
    if points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise ValueError(f"path must be [length, 2] and not empty, not {list(points.shape)}.")
    return potential_fields([points], shape, radius, norm)[0]


def potential_fields(
    paths: Sequence[NDArray[np.number]], shape: tuple[int, int], radius: float, norm: float
) -> Field:
    """`[paths, *shape]`."""
    points = np.concatenate(paths, dtype=np.float32)
    if not np.isfinite(points).all():
        raise ValueError("A path has NaN or infinity in it.")
    if len(shape) != 2 or min(shape) < 1 or shape[0] * shape[1] > MAX_CELLS:
        raise ValueError(f"shape must be (rows, columns), of 1 to {MAX_CELLS:,} cells: {shape}.")
    if not 0 < radius < np.inf:
        raise ValueError(f"radius must be positive, not {radius}.")
    if not 1 <= norm <= MAX_NORM:
        raise ValueError(f"norm must be from 1 to {MAX_NORM}, not {norm}.")
    edges = np.cumsum([0, *map(len, paths)])
    fields = np.empty((len(paths), *shape), np.float32)

    def fill(first: int) -> None:
        last = first + size
        _fill(points, edges[first : last + 1], float(radius), float(norm), fields[first:last])

    size = -(-len(paths) // THREADS)
    parallel_map(fill, range(0, len(paths), size))
    return fields


@njit(cache=True, nogil=True, inline="always")
def _power(x: float, norm: float) -> float:
    return x * x if norm == 2 else x if norm == 1 else x**norm


@njit(cache=True, nogil=True, fastmath={"nnan", "nsz"})
def _fill(points: Field, edges: NDArray[np.int64], radius: float, norm: float, out: Field) -> None:
    """The brightest point is the nearest, so each cell needs a minimum and then one root."""
    _, rows, columns = out.shape
    width = -(-columns // LANES) * LANES
    nearest, across = np.empty((rows, width)), np.ones(width)
    for path in range(len(out)):
        nearest[:] = 1
        for point in range(edges[path], edges[path + 1]):
            for column in range(columns):
                across[column] = _power(abs(column - points[point, 1]) / radius, norm)
            for row in range(rows):
                down = _power(abs(row - points[point, 0]) / radius, norm)
                for column in range(width):
                    nearest[row, column] = min(nearest[row, column], down + across[column])
        for row in range(rows):
            if norm == 2:
                for column in range(columns):
                    out[path, row, column] = 1 - np.sqrt(nearest[row, column])
            else:
                for column in range(columns):
                    out[path, row, column] = 1 - _power(nearest[row, column], 1 / norm)
