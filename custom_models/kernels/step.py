"""One step of many trials, under one set of weights or a population of them."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray

from rayexp.custom_models.cells import CELLS
from rayexp.custom_models.kernels.matmul import PANEL, affine, pack, pad
from rayexp.custom_models.kernels.scalars import OPTIONS, SOURCE_DIGEST, read_gates

BLOCK = 32  # trials stepped together; their buffers stay in the processor's cache
STATE_UNIT = 2**13  # a hidden value of 1.0 in fixed point


class Layer(NamedTuple):
    """An affine map for each member, laid out for `affine`."""

    panels: NDArray[Any]
    scale: NDArray[np.float32]
    bias: NDArray[np.float32]


def float_layer(weight: torch.Tensor, bias: torch.Tensor) -> Layer:
    """From `[members, outputs, inputs]` weights and `[members, outputs]` biases."""
    return Layer(pack(weight), np.ones(len(weight), np.float32), pad(bias))


def fixed_point_layer(weight: torch.Tensor, bias: torch.Tensor) -> Layer:
    """The same in 16-bit integers, at twice the speed, for inputs within [-1, 1].

    Each member's unit is the largest at which neither a weight nor a row's sum can overflow.
    """
    size = weight.abs()
    room = torch.maximum(size.amax((1, 2)) / 32000, size.sum(2).amax(1) * STATE_UNIT / 2e9)
    unit = 1 / room.clamp_min(1e-12)
    integers = (weight * unit[:, None, None]).round_().to(torch.int16)
    return Layer(pack(integers), (1 / (unit * STATE_UNIT)).numpy(), pad(bias))


@cache
def step_kernel(name: str, fixed_point: bool) -> Callable[..., None]:
    """Compile `step(inputs, state, active, input_layer, recurrent_layer, head, out)`.

    Trials are grouped by member. Those that are `active` get their `state` advanced in place and
    their row of `out` set to the head's reading of the new hidden state.
    """
    forward, _, gates, vectors, _ = CELLS[name]
    hidden_type = np.int16 if fixed_point else np.float32
    unit_value = np.float32(STATE_UNIT)
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True, **OPTIONS)
    def step(
        inputs: NDArray[np.float32],
        state: NDArray[np.float32],
        active: NDArray[np.bool_],
        input_layer: Layer,
        recurrent_layer: Layer,
        head: Layer,
        out: NDArray[np.float32],
    ) -> None:
        _ = digest
        members = len(head.scale)
        trials, width = len(state) // members, np.uint64(state.shape[1] // vectors)
        chosen = np.empty(BLOCK, np.uint64)
        seen = np.zeros((BLOCK, inputs.shape[1]), np.float32)
        old = np.zeros((BLOCK, state.shape[1] // vectors + 1), hidden_type)
        new = np.zeros((BLOCK, state.shape[1] // vectors), np.float32)
        # The spare panel keeps rows from falling on the same cache sets.
        x = np.empty((BLOCK, input_layer.bias.shape[1] + PANEL), np.float32)
        r = np.empty_like(x)
        read = np.empty((BLOCK, head.bias.shape[1]), np.float32)

        for member in range(members):
            trial, end = member * trials, (member + 1) * trials
            while trial < end:
                count = 0
                while trial < end and count < BLOCK:
                    chosen[count] = trial
                    count += active[trial]
                    trial += 1
                for i in range(count):
                    row = chosen[i]
                    for j in range(inputs.shape[1]):
                        seen[i, j] = inputs[row, j]
                    for j in range(width):
                        if fixed_point:
                            old[i, j] = np.int32(np.rint(state[row, j] * unit_value))
                        else:
                            old[i, j] = state[row, j]
                _apply(input_layer, member, seen, count, x)
                _apply(recurrent_layer, member, old, count, r)
                for i in range(count):
                    xs, rs, memory, hs = x[i], r[i], state[chosen[i]], new[i]
                    for j in range(width):
                        h, c = forward(
                            read_gates(xs, j, width, gates),
                            read_gates(rs, j, width, gates),
                            memory[j],
                            memory[j + width] if vectors == 2 else memory[j],
                        )
                        memory[j] = hs[j] = h
                        if vectors == 2:
                            memory[j + width] = c
                _apply(head, member, new, count, read)
                for i in range(count):
                    row = chosen[i]
                    for j in range(out.shape[1]):
                        out[row, j] = read[i, j]

    return step


@njit(forceinline=True)
def _apply(layer: Layer, member: int, rows: NDArray[Any], count: int, out: NDArray[Any]) -> None:
    affine(rows, count, layer.panels[member], layer.scale[member], layer.bias[member], out)
