"""`drive_kernel` in double precision, for so few states that torch's calls would be the cost."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit
from numpy.typing import NDArray

from rayexp.custom_models.cells import CELLS
from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.drive import lead

MOST_VALUES = 2**20  # rows times recurrent weights; past this, torch's matrix product wins

Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]


@cache
def precise_kernel(name: str) -> Callable[..., None]:
    forward, backward, gates, vectors, _ = CELLS[name]
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True)
    def drive(
        state: Doubles,
        first: Integers,
        period: Integers,
        periods: int,
        frames: Integers,
        actions: NDArray[np.float32],
        tolerance: float,
        projected: Doubles,
        weight: Doubles,
        bias: Doubles,
        head: Doubles,
        head_bias: Doubles,
        kept: Doubles,
        summed: Doubles,
        margin: Doubles,
        wrong: Integers,
    ) -> None:
        _ = digest
        width, r, logits = head.shape[1], bias.copy(), head_bias.copy()
        cell = (vectors - 1) * width
        for row, own in enumerate(state):
            for step in range(periods * period[row]):
                at, last = first[row] + step % period[row], step >= (periods - 1) * period[row]
                _affine(weight, bias, own, r)
                for j in range(width):
                    x, y = (
                        _gates(projected[frames[at]], j, width, gates),
                        _gates(r, j, width, gates),
                    )
                    h, c, share = own[j], own[cell + j], kept[row, cell + j]
                    new = forward(x, y, h, c)
                    dh, dc = (0.0, share) if vectors == 2 else (share, 0.0)
                    direct = backward(x, y, h, c, dh, dc)[2:]
                    for k in range(vectors):
                        own[k * width + j] = new[k]
                        if last:
                            kept[row, k * width + j] = direct[k]
                            summed[row, k * width + j] += new[k]
                if last:
                    _affine(head, head_bias, own, logits)
                    ahead = lead(logits, actions[at], tolerance)
                    margin[row] = min(margin[row], ahead)
                    wrong[row] += not ahead > 0

    return drive


@njit(nogil=True, fastmath={"reassoc", "contract"})
def _affine(weight: Doubles, bias: Doubles, values: Doubles, out: Doubles) -> None:
    for i in range(len(weight)):
        total = bias[i]
        for j in range(weight.shape[1]):
            total += weight[i, j] * values[j]
        out[i] = total


@njit(forceinline=True)
def _gates(values: Doubles, unit: int, width: int, gates: int) -> tuple[float, ...]:
    """Filled up to four by going round."""
    return (
        values[unit],
        values[unit + 1 % gates * width],
        values[unit + 2 % gates * width],
        values[unit + 3 % gates * width],
    )
