"""Many states of one cell, each taken round a periodic sequence of inputs."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit
from numpy.typing import NDArray

from rayexp.custom_models.cells import CELLS, ONE
from rayexp.custom_models.kernels.gates import SOURCE_DIGEST, read_gates
from rayexp.custom_models.kernels.matmul import PANEL, affine
from rayexp.custom_models.kernels.vectors import LANES, load, scratch, store, total

BLOCK = 32  # states that go round together; their buffers stay in the processor's cache

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@cache
def drive_kernel(name: str) -> Callable[..., None]:
    """Compile `periods` trips of each row of `state`, in place. Rows come longest period first.

    At step `t` a row reads `projected[frames[first[row] + t]]`, the affine map of its input. The
    last trip multiplies into `kept` and adds to `summed` and `wrong`, and lowers `margin`.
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
        actions: Integers,
        projected: Floats,
        panels: Floats,
        bias: Floats,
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
                    affine(h, count, panels, ONE, bias, r)
                    for i in range(count):
                        row = top + i
                        frame = frames[first[row] + t]
                        for j in range(0, width, LANES):
                            x = read_gates(projected, frame, j, width, gates)
                            y = read_gates(r, i, j, width, gates)
                            old_h, old_c = load(h, (i, j), LANES), load(c, (i, j), LANES)
                            new_h, new_c = forward(x, y, old_h, old_c)
                            if last:
                                left = width - j
                                k = load(kept, (row, cell + j), left)
                                dh, dc = (zero, k) if vectors == 2 else (k, zero)
                                _, _, dh, dc = backward(x, y, old_h, old_c, dh, dc)
                                store(kept, (row, j), left, dh)
                                store(summed, (row, j), left, load(summed, (row, j), left) + new_h)
                                if vectors == 2:
                                    store(kept, (row, cell + j), left, dc)
                                    both = load(summed, (row, cell + j), left) + new_c
                                    store(summed, (row, cell + j), left, both)
                            store(h, (i, j), LANES, new_h)
                            if vectors == 2:
                                store(c, (i, j), LANES, new_c)
                    for i in range(count if last else 0):
                        for choice in range(choices):
                            sums = zero
                            for j in range(0, width, LANES):
                                weight = load(head, (choice, j), width - j)
                                sums = sums + weight * load(h, (i, j), width - j)
                            logits[choice] = total(sums) + head_bias[choice]
                        action, rival = actions[first[top + i] + t], np.float32(-np.inf)
                        for choice in range(choices):
                            rival = rival if choice == action else max(rival, logits[choice])
                        margin[top + i] = min(margin[top + i], logits[action] - rival)
                        wrong[top + i] += not logits[action] > rival
            for i in range(rows):
                for j in range(0, width, LANES):
                    store(state, (top + i, j), width - j, load(h, (i, j), LANES))
                    if vectors == 2:
                        store(state, (top + i, cell + j), width - j, load(c, (i, j), LANES))

    return drive
