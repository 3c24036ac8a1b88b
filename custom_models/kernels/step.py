"""One step of many trials, under one set of weights or a population of them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray

from rayexp.custom_models.cells import CELLS
from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.gates import read_gates
from rayexp.custom_models.kernels.matmul import PANEL, SMALL_INTEGER, affine, pack, pad
from rayexp.custom_models.kernels.vectors import LANES, bare, clamp, load, scratch, store, total

BLOCK = 32  # trials stepped together; their buffers stay in the processor's cache
STEPS = 127  # from 0 to the largest value, in fixed point


# Each member's panels, scale and bias for `affine`. numba is slow to dispatch on named tuples.
Layer = tuple[NDArray[Any], NDArray[np.float32], NDArray[np.float32]]


def float_layer(weight: torch.Tensor, bias: torch.Tensor) -> Layer:
    """From `[members, outputs, inputs]` weights and `[members, outputs]` biases."""
    return pack(weight), np.ones(len(weight), np.float32), pad(bias)


def fixed_point_layer(weight: torch.Tensor, bias: torch.Tensor) -> Layer:
    """The same in 8-bit integers, for inputs in [-1, 1] that arrive as `STEPS * (input + 1)`."""
    flat = weight.flatten(1)
    unit = (torch.maximum(flat.amax(1), -flat.amin(1)).clamp_min(1e-12) / STEPS).numpy()
    integers, shifted = np.empty(weight.shape, SMALL_INTEGER), bias.clone()
    _round(weight.contiguous().numpy(), unit, integers, shifted.numpy())
    return pack(torch.from_numpy(integers)), unit / STEPS, pad(shifted)


@njit(cache=True, nogil=True)
def _round(
    weight: NDArray[np.float32],
    unit: NDArray[np.float32],
    out: NDArray[Any],
    bias: NDArray[np.float32],
) -> None:
    """Round weights to each member's `unit`, and take the inputs' offset out of the `bias`."""
    members, outputs, inputs = weight.shape
    for member in range(members):
        scale = np.float32(1 / unit[member])
        for row in range(outputs):
            row_sum = np.int32(0)
            for j in range(inputs):
                rounded = np.int32(np.rint(weight[member, row, j] * scale))
                out[member, row, j] = rounded
                row_sum += rounded
            bias[member, row] -= row_sum * unit[member]


@cache
def step_kernel(name: str, fixed_point: bool) -> Callable[..., None]:
    """Compile a policy's step: an `encoder` with a ReLU (or None), the cell and the head.

    Trials are grouped by member. Those that are `active` get their `state` advanced in place and
    their row of `out` set to the head's reading of the new hidden state.
    """
    forward, _, gates, vectors, _ = CELLS[name]
    hidden_type = SMALL_INTEGER if fixed_point else np.float32
    unit, offset = np.array([STEPS, STEPS] if fixed_point else [1, 0], np.float32)
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True)
    def step(
        inputs: NDArray[np.float32],
        state: NDArray[np.float32],
        active: NDArray[np.bool_],
        encoder: Layer | None,
        input_layer: Layer,
        recurrent_layer: Layer,
        head: NDArray[np.float32],
        head_bias: NDArray[np.float32],
        out: NDArray[np.float32],
    ) -> None:
        _ = digest
        (members, readings, width), features = head.shape, inputs.shape[1]
        trials, cell = len(state) // members, (vectors - 1) * width
        chosen = np.empty(BLOCK, np.int64)
        seen = scratch(BLOCK, (features // LANES + 1) * LANES, np.float32)
        old = scratch(BLOCK, (width // PANEL + 1) * PANEL, hidden_type)
        # The spare panel also keeps rows from falling on the same cache sets.
        x = scratch(BLOCK, input_layer[2].shape[1] + PANEL, np.float32)
        r = scratch(BLOCK, x.shape[1], np.float32)
        encoded = seen if encoder is None else scratch(BLOCK, encoder[2].shape[1], np.float32)

        for member in range(members):
            trial, end = member * trials, (member + 1) * trials
            while trial < end:
                trial, count = choose(active, trial, end, chosen)
                for i in range(count):
                    row = chosen[i]
                    for j in range(0, width, LANES):
                        store(old, (i, j), LANES, load(state, (row, j), width - j) * unit + offset)
                encode(inputs, chosen, count, encoder, member, seen, encoded)
                apply(input_layer, member, encoded, count, x)
                apply(recurrent_layer, member, old, count, r)
                for i in range(count):
                    row = chosen[i]
                    for j in range(0, width, LANES):
                        h, c = forward(
                            read_gates(x, i, j, width, gates),
                            read_gates(r, i, j, width, gates),
                            load(state, (row, j), width - j),
                            load(state, (row, cell + j), width - j),
                        )
                        store(state, (row, j), width - j, h)
                        if vectors == 2:
                            store(state, (row, cell + j), width - j, c)
                for i in range(count):
                    row = chosen[i]
                    for k in range(readings):
                        sums = load(head, (member, k, 0), 0)
                        for j in range(0, width, LANES):
                            weight = load(head, (member, k, j), width - j)
                            sums = sums + weight * load(state, (row, j), width - j)
                        out[row, k] = total(sums) + head_bias[member, k]

    return step


@bare(forceinline=True)
def choose(
    active: NDArray[np.bool_], trial: int, end: int, chosen: NDArray[np.int64]
) -> tuple[int, int]:
    """Put the next active trials into `chosen`. Returns where to go on, and how many they are."""
    count = 0
    while trial < end and count < BLOCK:
        chosen[count] = trial
        count += active[trial]
        trial += 1
    return trial, count


@bare(forceinline=True)
def encode(
    inputs: NDArray[np.float32],
    chosen: NDArray[np.int64],
    count: int,
    encoder: Layer | None,
    member: int,
    seen: NDArray[np.float32],
    encoded: NDArray[np.float32],
) -> None:
    """Copy the chosen inputs to `seen`, and take them through any `encoder` to `encoded`."""
    features = inputs.shape[1]
    for i in range(count):
        for j in range(0, features, LANES):
            store(seen, (i, j), LANES, load(inputs, (chosen[i], j), features - j))
    if encoder is not None:
        apply(encoder, member, seen, count, encoded)
        for i in range(count):
            for j in range(0, encoder[2].shape[1], LANES):
                store(encoded, (i, j), LANES, clamp(load(encoded, (i, j), LANES), 0.0, np.inf))


@bare(forceinline=True)
def apply(layer: Layer, member: int, rows: NDArray[Any], count: int, out: NDArray[Any]) -> None:
    panels, scale, bias = layer
    affine(rows, count, panels[member], scale[member], bias[member], out)
