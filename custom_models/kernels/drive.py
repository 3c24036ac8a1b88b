"""Many states of one cell, each taken round a periodic sequence of inputs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.custom_models.cells import CELLS, ONE
from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.gates import read_gate_pairs
from rayexp.custom_models.kernels.matmul import PANEL, affine
from rayexp.custom_models.kernels.vectors import LANES, load, load_pair, scratch, store, total

BLOCK = 32  # states that go round together; their buffers stay in the processor's cache
_INPUT_LENGTH = np.float32(32_700)

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


def rounded(weight: Tensor) -> tuple[Tensor, float]:
    """A matrix as 16-bit integers, and their unit.

    No row is longer than 65,000 and no input than `_INPUT_LENGTH`, so no 32-bit sum overflows.
    """
    unit = max(float(weight.norm(dim=1).max()) / 65_000, float(weight.abs().max()) / 32_767, 1e-30)
    return (weight / unit).round().short(), unit


@cache
def drive_kernel(name: str, relative: bool) -> Callable[..., None]:
    """Compile `periods` trips of each row of `state`, in place. Rows come longest period first.

    At step `t` a row reads `projected[frames[first[row] + t]]`, the affine map of its input. The
    last trip multiplies into `kept` and adds to `summed` and `wrong`, and lowers `margin`.

    A `relative` kernel is given nearby states, `anchors`, and their exact recurrent products,
    `anchored`, for each step. It multiplies only the difference, in 16-bit integers, which takes
    half the time. Its error is about 1e-4 of that difference, and so vanishes along with it.
    """
    forward, backward, gates, vectors, _ = CELLS[name]
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True)
    def drive(
        state: Floats,
        first: Integers,
        period: Integers,
        periods: int,
        frames: Integers,
        actions: Floats,
        tolerance: float,
        projected: Floats,
        panels: NDArray[Any],
        bias: Floats,
        unit: float,
        anchors: Floats,
        anchored: Floats,
        head: Floats,
        head_bias: Floats,
        kept: Floats,
        summed: Floats,
        margin: Floats,
        wrong: Integers,
    ) -> None:
        _ = digest
        choices, width = head.shape
        cell = (vectors - 1) * width
        # The spare panel keeps rows from falling on the same cache sets.
        h = scratch(BLOCK, (width // PANEL + 1) * PANEL, np.float32)
        c = scratch(BLOCK, h.shape[1], np.float32)
        r = scratch(BLOCK, len(bias) + PANEL, np.float32)
        whole, scales = scratch(BLOCK, h.shape[1], np.int16), np.ones(BLOCK, np.float32)
        zero, logits = load(h, (0, 0), 0), np.empty(choices, np.float32)

        for top in range(0, len(state), BLOCK):
            rows = min(BLOCK, len(state) - top)
            for i in range(rows):
                for j in range(0, width, LANES):
                    store(h, (i, j), LANES, load(state, (top + i, j), width - j))
                    store(c, (i, j), LANES, load(state, (top + i, cell + j), width - j))
            for trip in range(periods):
                count, last = rows, trip == periods - 1
                for t in range(period[top]):
                    while period[top + count - 1] <= t:
                        count -= 1
                    if relative:
                        for i in range(count):
                            scales[i] = _unit_of_difference(h, i, anchors, first[top + i] + t)
                        for i in range(count):
                            at, scale = first[top + i] + t, ONE / scales[i]
                            for j in range(0, width, LANES):
                                difference = _difference(h, i, anchors, at, j)
                                store(whole, (i, j), LANES, difference * scale)
                        affine(whole, count, panels, np.float32(unit), bias, r)
                    else:
                        affine(h, count, panels, ONE, bias, r)
                    for i in range(count):
                        row, at = top + i, first[top + i] + t
                        frame = frames[at]
                        for j in range(0, width, PANEL):
                            x = read_gate_pairs(projected, frame, j, width, gates)
                            y = read_gate_pairs(r, i, j, width, gates)
                            if relative:
                                a, s = read_gate_pairs(anchored, at, j, width, gates), scales[i]
                                y = (
                                    a[0] + s * y[0],
                                    a[1] + s * y[1],
                                    a[2] + s * y[2],
                                    a[3] + s * y[3],
                                )
                            old_h, old_c = load_pair(h, (i, j), PANEL), load_pair(c, (i, j), PANEL)
                            new_h, new_c = forward(x, y, old_h, old_c)
                            if last:
                                left = width - j
                                k = load_pair(kept, (row, cell + j), left)
                                dh, dc = (k - k, k) if vectors == 2 else (k, k - k)
                                _, _, dh, dc = backward(x, y, old_h, old_c, dh, dc)
                                store(kept, (row, j), left, dh)
                                store(
                                    summed,
                                    (row, j),
                                    left,
                                    load_pair(summed, (row, j), left) + new_h,
                                )
                                if vectors == 2:
                                    store(kept, (row, cell + j), left, dc)
                                    both = load_pair(summed, (row, cell + j), left) + new_c
                                    store(summed, (row, cell + j), left, both)
                            store(h, (i, j), PANEL, new_h)
                            if vectors == 2:
                                store(c, (i, j), PANEL, new_c)
                    for i in range(count if last else 0):
                        for choice in range(choices):
                            sums = zero
                            for j in range(0, width, LANES):
                                weight = load(head, (choice, j), width - j)
                                sums = sums + weight * load(h, (i, j), width - j)
                            logits[choice] = total(sums) + head_bias[choice]
                        ahead = lead(logits, actions[first[top + i] + t], tolerance)
                        margin[top + i] = min(margin[top + i], ahead)
                        wrong[top + i] += not ahead > 0
            for i in range(rows):
                for j in range(0, width, LANES):
                    store(state, (top + i, j), width - j, load(h, (i, j), LANES))
                    if vectors == 2:
                        store(state, (top + i, cell + j), width - j, load(c, (i, j), LANES))

    return drive


@njit(forceinline=True)
def lead(readings: NDArray[Any], action: Floats, tolerance: float) -> Any:
    """Of the action's logit; or with a `tolerance`, what a continuous action leaves of that."""
    real = readings.dtype.type
    worst = real(-np.inf)
    for k, reading in enumerate(readings):
        if tolerance:
            worst = max(abs(min(max(reading, real(-1)), real(1)) - action[k]), worst)
        elif k != action[0]:
            worst = max(worst, reading)
    return (real(tolerance) if tolerance else readings[int(action[0])]) - worst


@njit(forceinline=True)
def _difference(h: Floats, i: int, anchors: Floats, at: int, j: int) -> Any:
    left = anchors.shape[1] - j
    return load(h, (i, j), left) - load(anchors, (at, j), left)


@njit(forceinline=True)
def _unit_of_difference(h: Floats, i: int, anchors: Floats, at: int) -> np.float32:
    """The unit in which `h[i] - anchors[at]` has `_INPUT_LENGTH`."""
    width, squares = anchors.shape[1], load(h, (0, 0), 0)
    for j in range(0, width, LANES):
        difference = _difference(h, i, anchors, at, j)
        squares = squares + difference * difference
    return np.float32(max(np.sqrt(total(squares)), np.float32(1e-15)) / _INPUT_LENGTH)
