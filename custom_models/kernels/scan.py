"""A cell and a linear head run over whole sequences, with backpropagation through time."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayexp.custom_models.cells import CELLS
from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.gates import read_gates, write_gates
from rayexp.custom_models.kernels.matmul import (
    PANEL,
    TILE_ROWS,
    add_outer,
    affine,
    pack,
    pad,
    round_up,
)
from rayexp.custom_models.kernels.threads import parallel_map
from rayexp.custom_models.kernels.vectors import LANES, load, scratch, store

BLOCK = 16  # sequences that one thread steps together; half as many if that is all there are
CHUNK = 8 * BLOCK  # rows whose gradients are gathered before they are multiplied into the weights'

Floats = NDArray[np.float32]


@cache
def _kernels(name: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """Compile both passes over one block. Row `t * block + i` is step `t` of sequence `i`."""
    cell_forward, cell_backward, gates, vectors, _ = CELLS[name]
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True)
    def forward(
        block: int,
        width: int,
        weights: tuple[Floats, ...],
        inputs: Floats,
        states: Floats,
        r: Floats,
        readings: Floats,
    ) -> None:
        """Fill `states` from its first step on, and keep the recurrent products in `r`."""
        _ = digest
        w_ih, b_ih, w_hh, b_hh, w_head, b_head = weights
        x, cell = scratch(block, r.shape[1], np.float32), (vectors - 1) * width
        for first in range(0, len(inputs), block):
            affine(inputs[first:], block, w_ih, 1.0, b_ih, x)
            affine(states[first:], block, w_hh, 1.0, b_hh, r[first:])
            for row in range(first, first + block):
                for j in range(0, width, LANES):
                    h, c = cell_forward(
                        read_gates(x, row - first, j, width, gates),
                        read_gates(r, row, j, width, gates),
                        load(states, (row, j), width - j),
                        load(states, (row, cell + j), width - j),
                    )
                    store(states, (row + block, j), width - j, h)
                    if vectors == 2:
                        store(states, (row + block, cell + j), width - j, c)
            affine(states[first + block :], block, w_head, 1.0, b_head, readings[first:])

    @njit(cache=True, nogil=True)
    def backward(
        block: int,
        width: int,
        weights: tuple[Floats, ...],
        inputs: Floats,
        states: Floats,
        r: Floats,
        d_readings: Floats,
        d_state: Floats,
        d_inputs: Floats,
        *d_weights: Floats,
    ) -> None:
        """Carry `d_state` from the end to the start, and add to `d_weights`."""
        _ = digest
        w_ih, b_ih, w_ih_transposed, w_hh_transposed, w_head_transposed = weights
        d_w_ih, d_b_ih, d_w_hh, d_b_hh, d_w_head, d_b_head = d_weights
        columns, cell = r.shape[1], (vectors - 1) * width
        x, d_hidden = scratch(block, columns, np.float32), scratch(block, columns, np.float32)
        dx, dr = scratch(CHUNK, columns, np.float32), scratch(CHUNK, columns, np.float32)
        no_bias = scratch(1, columns + d_inputs.shape[1], np.float32)[0]
        for first in range(len(inputs) - block, -1, -block):
            affine(inputs[first:], block, w_ih, 1.0, b_ih, x)
            affine(d_readings[first:], block, w_head_transposed, 1.0, no_bias, d_hidden)
            slot = first % CHUNK
            for i in range(block):
                for j in range(0, width, LANES):
                    row, left = first + i, width - j
                    d_x, d_r, dh, dc = cell_backward(
                        read_gates(x, i, j, width, gates),
                        read_gates(r, row, j, width, gates),
                        load(states, (row, j), left),
                        load(states, (row, cell + j), left),
                        load(d_state, (i, j), left) + load(d_hidden, (i, j), LANES),
                        load(d_state, (i, cell + j), left),
                    )
                    write_gates(dx, slot + i, j, width, gates, d_x)
                    write_gates(dr, slot + i, j, width, gates, d_r)
                    store(d_state, (i, j), left, dh)
                    if vectors == 2:
                        store(d_state, (i, cell + j), left, dc)
            affine(dr[slot:], block, w_hh_transposed, 1.0, no_bias, d_hidden)
            for i in range(block):
                for j in range(0, width, LANES):
                    direct = load(d_state, (i, j), width - j)
                    store(d_state, (i, j), width - j, direct + load(d_hidden, (i, j), LANES))
            if d_inputs.shape[1]:
                affine(dx[slot:], block, w_ih_transposed, 1.0, no_bias, d_inputs[first:])
            if slot == 0:
                count = min(CHUNK, len(inputs) - first)
                add_outer(inputs[first:], dx, count, d_w_ih, d_b_ih)
                add_outer(states[first:], dr, count, d_w_hh, d_b_hh)
                add_outer(states[first + block :], d_readings[first:], count, d_w_head, d_b_head)

    return forward, backward


def _block(batch: int) -> int:
    return BLOCK if batch > BLOCK else BLOCK // 2


def _to_rows(sequences: Tensor, multiple: int = TILE_ROWS) -> Floats:
    """A copy of `[batch, time, features]` as `[blocks, rows, features]`, padded with zeros."""
    batch, length, features = sequences.shape
    block = _block(batch)
    whole = torch.nn.functional.pad(sequences.detach(), (0, 0, 0, 0, 0, -batch % block))
    rows = torch.zeros(len(whole) // block, length, block, round_up(features, multiple))
    rows[..., :features] = whole.unflatten(0, (-1, block)).transpose(1, 2)
    return rows.flatten(1, 2).numpy()


def _from_rows(rows: Floats, batch: int, features: int) -> Tensor:
    steps = torch.from_numpy(rows)[..., :features].unflatten(1, (-1, _block(batch)))
    return steps.transpose(1, 2).flatten(0, 1)[:batch]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, state: Tensor, inputs: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        w_ih, b_ih, w_hh, b_hh, w_head, b_head = (weight.detach() for weight in weights)
        (batch, size), width = state.shape, w_hh.shape[1]
        rows, block = _to_rows(inputs), _block(batch)
        blocks, length, _ = rows.shape
        states = torch.empty(blocks, length + block, round_up(size, TILE_ROWS)).numpy()
        states[:, :block] = _to_rows(state[:, None])
        # The spare panel also keeps rows from falling on the same cache sets.
        r = torch.empty(blocks, length, round_up(len(w_hh), PANEL) + PANEL).numpy()
        readings = torch.empty(blocks, length, round_up(len(w_head), PANEL)).numpy()
        packed = pack(w_ih), pad(b_ih), pack(w_hh), pad(b_hh), pack(w_head), pad(b_head)
        parallel_map(partial(_kernels(name)[0], block, width, packed), rows, states, r, readings)
        ctx.save_for_backward(*weights)
        ctx.name, ctx.arrays = name, (packed[:2], rows, states, r)
        last = _from_rows(states[:, -block:], batch, size)[:, 0].clone()
        return _from_rows(readings, batch, len(w_head)), last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_readings: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        w_ih, _, w_hh, _, w_head, _ = ctx.saved_tensors
        input_layer, rows, states, r = ctx.arrays
        matrices = w_ih, w_hh, w_head
        wanted = w_ih.shape[1] if ctx.needs_input_grad[2] else 0
        d_inputs = torch.empty(*rows.shape[:2], round_up(wanted, PANEL)).numpy()
        d_state = _to_rows(d_last[:, None])
        d_weights = [
            torch.zeros(len(rows), *shape, round_up(len(matrix), PANEL))
            for matrix in matrices
            for shape in ([round_up(matrix.shape[1], TILE_ROWS)], [])
        ]
        packed = *input_layer, *(pack(matrix.T) for matrix in matrices)
        parallel_map(
            partial(_kernels(ctx.name)[1], _block(len(d_last)), w_hh.shape[1], packed),
            *(rows, states, r, _to_rows(d_readings, PANEL), d_state, d_inputs),
            *(d.numpy() for d in d_weights),
        )
        totals = [
            d.sum(0)[..., : len(weight)].t()[..., : weight.shape[-1]]
            for d, weight in zip(d_weights, ctx.saved_tensors, strict=True)
        ]
        return (
            None,
            _from_rows(d_state, *d_last.shape)[:, 0],
            _from_rows(d_inputs, len(d_last), wanted) if wanted else None,
            *totals,
        )


def compiled_scan(
    name: str, state: Tensor, inputs: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """`Core.read` for a cell, given the weight and bias of its input, its state and the head.

    It can be differentiated once.
    """
    return _Scan.apply(name, state, inputs, *weights)
