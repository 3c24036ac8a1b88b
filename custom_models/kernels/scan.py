"""A cell run over whole sequences, with backpropagation through time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numba import config, njit
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayexp.custom_models.cells import CELLS
from rayexp.custom_models.kernels.gates import SOURCE_DIGEST, read_gates, write_gates
from rayexp.custom_models.kernels.matmul import (
    PANEL,
    TILE_ROWS,
    add_outer,
    affine,
    pack,
    pad,
    round_up,
)
from rayexp.custom_models.kernels.vectors import LANES, load, scratch, store

BLOCK = 16  # sequences that one thread steps together
CHUNK = 8 * BLOCK  # rows whose gradients are gathered before they are multiplied into the weights'

Floats = NDArray[np.float32]
Weights = tuple[Floats, Floats, Floats, Floats]


@cache
def _kernels(name: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """Compile both passes over one block. Row `t * BLOCK + i` is step `t` of sequence `i`."""
    cell_forward, cell_backward, gates, vectors, _ = CELLS[name]
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True)
    def forward(width: int, weights: Weights, inputs: Floats, states: Floats, r: Floats) -> None:
        """Fill `states` from its first step on, and keep the recurrent products in `r`."""
        _ = digest
        w_ih, b_ih, w_hh, b_hh = weights
        x, cell = scratch(BLOCK, r.shape[1], np.float32), (vectors - 1) * width
        for first in range(0, len(inputs), BLOCK):
            affine(inputs[first:], BLOCK, w_ih, 1.0, b_ih, x)
            affine(states[first:], BLOCK, w_hh, 1.0, b_hh, r[first:])
            for row in range(first, first + BLOCK):
                for j in range(0, width, LANES):
                    h, c = cell_forward(
                        read_gates(x, row - first, j, width, gates),
                        read_gates(r, row, j, width, gates),
                        load(states, (row, j), width - j),
                        load(states, (row, cell + j), width - j),
                    )
                    store(states, (row + BLOCK, j), width - j, h)
                    if vectors == 2:
                        store(states, (row + BLOCK, cell + j), width - j, c)

    @njit(cache=True, nogil=True)
    def backward(
        width: int,
        weights: Weights,
        inputs: Floats,
        states: Floats,
        r: Floats,
        d_outputs: Floats,
        d_state: Floats,
        d_inputs: Floats,
        *d_weights: Floats,
    ) -> None:
        """Carry `d_state` from the end to the start, and add to `d_weights`."""
        _ = digest
        w_ih, b_ih, w_ih_transposed, w_hh_transposed = weights
        d_w_ih, d_b_ih, d_w_hh, d_b_hh = d_weights
        columns, cell = r.shape[1], (vectors - 1) * width
        x, d_hidden = scratch(BLOCK, columns, np.float32), scratch(BLOCK, columns, np.float32)
        dx, dr = scratch(CHUNK, columns, np.float32), scratch(CHUNK, columns, np.float32)
        no_bias = scratch(1, columns + d_inputs.shape[1], np.float32)[0]
        for first in range(len(inputs) - BLOCK, -1, -BLOCK):
            affine(inputs[first:], BLOCK, w_ih, 1.0, b_ih, x)
            slot = first % CHUNK
            for i in range(BLOCK):
                for j in range(0, width, LANES):
                    row, left = first + i, width - j
                    d_x, d_r, dh, dc = cell_backward(
                        read_gates(x, i, j, width, gates),
                        read_gates(r, row, j, width, gates),
                        load(states, (row, j), left),
                        load(states, (row, cell + j), left),
                        load(d_state, (i, j), left) + load(d_outputs, (i, first // BLOCK, j), left),
                        load(d_state, (i, cell + j), left),
                    )
                    write_gates(dx, slot + i, j, width, gates, d_x)
                    write_gates(dr, slot + i, j, width, gates, d_r)
                    store(d_state, (i, j), left, dh)
                    if vectors == 2:
                        store(d_state, (i, cell + j), left, dc)
            affine(dr[slot:], BLOCK, w_hh_transposed, 1.0, no_bias, d_hidden)
            for i in range(BLOCK):
                for j in range(0, width, LANES):
                    direct = load(d_state, (i, j), width - j)
                    store(d_state, (i, j), width - j, direct + load(d_hidden, (i, j), LANES))
            if d_inputs.shape[1]:
                affine(dx[slot:], BLOCK, w_ih_transposed, 1.0, no_bias, d_inputs[first:])
            if slot == 0:
                count = min(CHUNK, len(inputs) - first)
                add_outer(inputs[first:], dx, count, d_w_ih, d_b_ih)
                add_outer(states[first:], dr, count, d_w_hh, d_b_hh)

    return forward, backward


def _each_block(kernel: Callable[..., None], *arrays: Floats) -> None:
    """Run a pass on every block, on every core unless `NUMBA_NUM_THREADS` says otherwise."""
    with ThreadPoolExecutor(config.NUMBA_NUM_THREADS) as threads:
        list(threads.map(kernel, *arrays))


def _pad(sequences: Tensor, multiple: int = 1) -> Tensor:
    """Lay out `[batch, time, features]` as `[blocks, BLOCK, time, features]`, padded with zeros."""
    batch, _, features = sequences.shape
    if batch % BLOCK or features % multiple:
        padding = 0, -features % multiple, 0, 0, 0, -batch % BLOCK
        sequences = torch.nn.functional.pad(sequences, padding)
    return sequences.detach().unflatten(0, (-1, BLOCK))


def _to_rows(sequences: Tensor) -> Floats:
    return _pad(sequences, TILE_ROWS).transpose(1, 2).flatten(1, 2).contiguous().numpy()


def _from_rows(rows: Floats, batch: int, features: int) -> Tensor:
    steps = torch.from_numpy(rows)[..., :features].unflatten(1, (-1, BLOCK))
    return steps.transpose(1, 2).flatten(0, 1)[:batch]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, state: Tensor, inputs: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        w_ih, b_ih, w_hh, b_hh = (weight.detach() for weight in weights)
        (batch, size), width = state.shape, w_hh.shape[1]
        rows = _to_rows(inputs)
        blocks, length, _ = rows.shape
        states = torch.empty(blocks, length + BLOCK, round_up(size, TILE_ROWS)).numpy()
        states[:, :BLOCK] = _to_rows(state[:, None])
        # The spare panel also keeps rows from falling on the same cache sets.
        r = torch.empty(blocks, length, round_up(len(w_hh), PANEL) + PANEL).numpy()
        packed = pack(w_ih), pad(b_ih), pack(w_hh), pad(b_hh)
        _each_block(partial(_kernels(name)[0], width, packed), rows, states, r)
        ctx.save_for_backward(*weights)
        ctx.name, ctx.arrays = name, (packed[:2], rows, states, r)
        outputs = _from_rows(states[:, BLOCK:], batch, width)
        return outputs, _from_rows(states[:, -BLOCK:], batch, size)[:, 0].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        w_ih, _, w_hh, _ = ctx.saved_tensors
        input_layer, rows, states, r = ctx.arrays
        batch, (gated, features), width = len(d_last), w_ih.shape, w_hh.shape[1]
        wanted = features if ctx.needs_input_grad[2] else 0
        d_inputs = torch.empty(*rows.shape[:2], round_up(wanted, PANEL)).numpy()
        d_state = _to_rows(d_last[:, None].clone())
        d_weights = [
            torch.zeros(len(rows), *shape, round_up(gated, PANEL))
            for shape in ([round_up(features, TILE_ROWS)], [], [round_up(width, TILE_ROWS)], [])
        ]
        packed = *input_layer, pack(w_ih.T), pack(w_hh.T)
        _each_block(
            partial(_kernels(ctx.name)[1], width, packed),
            *(rows, states, r, _pad(d_outputs).contiguous().numpy(), d_state, d_inputs),
            *(d.numpy() for d in d_weights),
        )
        d_w_ih, d_b_ih, d_w_hh, d_b_hh = (d.sum(0)[..., :gated] for d in d_weights)
        return (
            None,
            _from_rows(d_state, *d_last.shape)[:, 0],
            _from_rows(d_inputs, batch, features) if wanted else None,
            *(d_w_ih[:features].T, d_b_ih, d_w_hh[:width].T, d_b_hh),
        )


def compiled_scan(
    name: str, state: Tensor, inputs: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """`Core.scan` for a cell with `weight_ih, bias_ih, weight_hh, bias_hh`; differentiable once."""
    outputs, last = _Scan.apply(name, state, inputs, *weights)  # type: ignore[no-untyped-call]
    return outputs, last
