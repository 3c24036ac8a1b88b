"""A Mamba block run over whole sequences, with backpropagation through time.

It works on a few steps of one sequence at a time, so the state-space states of all steps never
exist at once: the backward pass recomputes them from the one saved at the start of each chunk.
Here that state is `[d_state, channels]`, and channels are padded to whole panels.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.mamba_parts import (
    LOG2_E,
    exp2,
    sigmoid,
    silu,
    silu_slope,
    softplus,
)
from rayexp.custom_models.kernels.matmul import PANEL, TILE_ROWS, add_outer, affine, pack, round_up
from rayexp.custom_models.kernels.threads import parallel_map
from rayexp.custom_models.kernels.vectors import LANES, bare, load, scratch, store, total

CHUNK = 32
_GROUPS = 16  # of sequences, each with its own sum of gradients: the result is that of any threads

Floats = NDArray[np.float32]
Arrays = tuple[Floats, ...]


@bare()
def _select(weights: Arrays, history: Floats, count: int, no_bias: Floats, buffers: Arrays) -> None:
    """From the convolution's inputs: its output, `x`, the selections, and `dt` before softplus."""
    taps, conv_bias, w_select, w_dt, dt_bias = weights
    convolved, x, selected, raw_dt = buffers
    for t in range(count):
        for j in range(0, x.shape[1], LANES):
            summed = load(conv_bias, (j,), LANES)
            for k in range(len(taps)):
                summed = summed + load(taps, (k, j), LANES) * load(history, (t + k, j), LANES)
            store(convolved, (t, j), LANES, summed)
            store(x, (t, j), LANES, silu(summed))
    affine(x, count, w_select, 1.0, no_bias, selected)
    affine(selected, count, w_dt, 1.0, dt_bias, raw_dt)


@bare(forceinline=True)
def _advance(
    ssm: Floats,
    rates: Floats,
    j: int,
    dt: Any,
    x: Any,
    selected: Floats,
    t: int,
    rank: int,
    past: Any,
) -> Any:
    """Step a vector of channels, and return their reading. Any `past` notes what decayed."""
    size, exponent, written = len(ssm), LOG2_E * dt, dt * x
    reading = load(ssm, (0, 0), 0)
    for n in range(size):
        decay = exp2(exponent * load(rates, (n, j), LANES))
        kept = decay * load(ssm, (n, j), LANES)
        if past is not None:
            store(past, (t * size + n, 0), LANES, decay)
            store(past, (t * size + n, LANES), LANES, kept)
        new = kept + selected[t, rank + n] * written
        store(ssm, (n, j), LANES, new)
        reading = reading + selected[t, rank + size + n] * new
    return reading


@njit
def _buffers(channels: int, selections: int) -> Arrays:
    def rows(columns: int) -> Floats:
        return scratch(CHUNK, columns, np.float32)

    return rows(channels), rows(channels), rows(selections), rows(channels)


@cache
def _kernels() -> tuple[Callable[..., None], Callable[..., None]]:
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True)
    def forward(
        length: int,
        matrices: Arrays,
        selecting: Arrays,
        rates: Floats,
        skip: Floats,
        inputs: Floats,
        history: Floats,
        gate: Floats,
        states: Floats,
        out: Floats,
    ) -> None:
        """`history` comes with its first rows, and `states` with its first chunk's."""
        _ = digest
        w_x, w_gate, w_out = matrices
        channels, recent, rank = len(skip), len(selecting[0]) - 1, selecting[3].shape[1]
        buffers = _buffers(channels, len(selecting[2]) * PANEL)
        gated, x, selected, raw_dt = buffers
        no_bias = scratch(1, channels + selected.shape[1], np.float32)[0]
        for b in range(len(inputs)):
            for first in range(0, length, CHUNK):
                count, z = min(CHUNK, length - first), gate[b, first:]
                affine(inputs[b, first:], count, w_x, 1.0, no_bias, history[b, recent + first :])
                affine(inputs[b, first:], count, w_gate, 1.0, no_bias, z)
                _select(selecting, history[b, first:], count, no_bias, buffers)
                ssm = states[b, first // CHUNK + 1]
                _copy(states[b, first // CHUNK], ssm)
                for j in range(0, channels, LANES):
                    for t in range(count):
                        dt, x_t = softplus(load(raw_dt, (t, j), LANES)), load(x, (t, j), LANES)
                        y = _advance(ssm, rates, j, dt, x_t, selected, t, rank, None)
                        y = y + load(skip, (j,), LANES) * x_t
                        store(gated, (t, j), LANES, y * silu(load(z, (t, j), LANES)))
                affine(gated, count, w_out, 1.0, no_bias, out[b, first:])

    @njit(cache=True, nogil=True)
    def backward(
        length: int,
        transposed: Arrays,
        selecting: Arrays,
        rates: Floats,
        skip: Floats,
        inputs: Floats,
        history: Floats,
        gate: Floats,
        states: Floats,
        d_out: Floats,
        d_history: Floats,
        d_states: Floats,
        d_inputs: Floats,
        d_matrices: Arrays,
        d_taps: Floats,
        d_rates: Floats,
        d_vectors: Floats,
    ) -> None:
        """Carry `d_states` from the end to the start, and add to the other gradients."""
        _ = digest
        w_in, w_select, w_dt, w_out = transposed
        d_w_in, d_w_select, d_w_dt, d_w_out = d_matrices
        d_conv_bias, d_dt_bias, d_skip = d_vectors[0], d_vectors[1], d_vectors[2]
        taps, size, channels = selecting[0], len(rates), len(skip)
        recent, rank = len(taps) - 1, selecting[3].shape[1]
        buffers = _buffers(channels, len(selecting[2]) * PANEL)
        convolved, x, selected, raw_dt = buffers
        d_gated, d_x, d_selected, d_raw_dt = _buffers(channels, selected.shape[1])
        gated, d_projected = (
            scratch(CHUNK, channels, np.float32),
            scratch(CHUNK, 2 * channels, np.float32),
        )
        ssm, dts = scratch(size, channels, np.float32), scratch(CHUNK, LANES, np.float32)
        past, shares = (
            scratch(CHUNK * size, 2 * LANES, np.float32),
            scratch(CHUNK * size, 2 * LANES, np.float32),
        )
        spare = scratch(2, 2 * channels + selected.shape[1], np.float32)
        no_bias, unused = spare[0], spare[1]
        zero = load(skip, (0,), 0)

        for b in range(len(inputs)):
            d_ssm, seen, d_seen = d_states[b], history[b], d_history[b]
            for first in range((length - 1) // CHUNK * CHUNK, -1, -CHUNK):
                count, z = min(CHUNK, length - first), gate[b, first:]
                _select(selecting, seen[first:], count, no_bias, buffers)
                affine(d_out[b, first:], count, w_out, 1.0, no_bias, d_gated)
                _copy(states[b, first // CHUNK], ssm)
                for j in range(0, channels, LANES):
                    for t in range(count):
                        dt, x_t = softplus(load(raw_dt, (t, j), LANES)), load(x, (t, j), LANES)
                        y = _advance(ssm, rates, j, dt, x_t, selected, t, rank, past)
                        y, z_t = y + load(skip, (j,), LANES) * x_t, load(z, (t, j), LANES)
                        d_y, opening = load(d_gated, (t, j), LANES), silu(z_t)
                        store(dts, (t, 0), LANES, dt)
                        store(gated, (t, j), LANES, y * opening)
                        store(d_projected, (t, channels + j), LANES, d_y * y * silu_slope(z_t))
                        store(d_gated, (t, j), LANES, d_y * opening)
                    for t in range(count - 1, -1, -1):
                        dt, x_t = load(dts, (t, 0), LANES), load(x, (t, j), LANES)
                        d_y, written = load(d_gated, (t, j), LANES), dt * x_t
                        d_written = d_dt = zero
                        for n in range(size):
                            row, write = t * size + n, selected[t, rank + n]
                            kept = load(past, (row, LANES), LANES)
                            d_new = load(d_ssm, (n, j), LANES) + selected[t, rank + size + n] * d_y
                            _add(shares, (row, 0), d_new * written)
                            _add(shares, (row, LANES), d_y * (kept + write * written))
                            d_written, d_exponent = d_written + write * d_new, d_new * kept
                            d_dt = d_dt + d_exponent * load(rates, (n, j), LANES)
                            _add(d_rates, (n, j), d_exponent * dt)
                            store(d_ssm, (n, j), LANES, d_new * load(past, (row, 0), LANES))
                        slope = sigmoid(load(raw_dt, (t, j), LANES))
                        store(d_raw_dt, (t, j), LANES, (d_dt + d_written * x_t) * slope)
                        store(d_x, (t, j), LANES, d_written * dt + d_y * load(skip, (j,), LANES))
                        _add(d_skip, (j,), d_y * x_t)

                affine(d_raw_dt, count, w_dt, 1.0, no_bias, d_selected)
                for t in range(count):
                    for n in range(size):
                        for half in range(2):
                            place = t * size + n, half * LANES
                            d_selected[t, rank + half * size + n] = total(
                                load(shares, place, LANES)
                            )
                            store(shares, place, LANES, zero)
                affine(d_selected, count, w_select, 1.0, no_bias, d_gated)
                for t in range(count - 1, -1, -1):
                    for j in range(0, channels, LANES):
                        d_conv = load(d_x, (t, j), LANES) + load(d_gated, (t, j), LANES)
                        d_conv = d_conv * silu_slope(load(convolved, (t, j), LANES))
                        _add(d_conv_bias, (j,), d_conv)
                        for k in range(len(taps)):
                            _add(d_taps, (k, j), d_conv * load(seen, (first + t + k, j), LANES))
                            _add(d_seen, (first + t + k, j), d_conv * load(taps, (k, j), LANES))
                        store(
                            d_projected, (t, j), LANES, load(d_seen, (first + t + recent, j), LANES)
                        )
                affine(d_projected, count, w_in, 1.0, no_bias, d_inputs[b, first:])
                add_outer(inputs[b, first:], d_projected, count, d_w_in, unused[: 2 * channels])
                add_outer(x, d_selected, count, d_w_select, unused[: selected.shape[1]])
                add_outer(selected, d_raw_dt, count, d_w_dt, d_dt_bias)
                add_outer(gated, d_out[b, first:], count, d_w_out, unused[: d_out.shape[2]])

    return forward, backward


@bare(forceinline=True)
def _add(array: Floats, index: Any, values: Any) -> None:
    store(array, index, LANES, load(array, index, LANES) + values)


@bare()
def _copy(source: Floats, target: Floats) -> None:
    for n in range(len(source)):
        for j in range(0, source.shape[1], LANES):
            store(target, (n, j), LANES, load(source, (n, j), LANES))


def _rows(sequences: Tensor) -> Floats:
    """`[batch, time, features]` with room for whole tiles and panels. It may not be a copy."""
    _, length, features = sequences.shape
    room = 0, -features % PANEL, 0, -length % TILE_ROWS
    return (
        (torch.nn.functional.pad(sequences, room) if any(room) else sequences).contiguous().numpy()
    )


def _groups(*arrays: Floats) -> list[list[Floats]]:
    return [np.array_split(array, min(len(array), _GROUPS)) for array in arrays]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recent: Tensor, ssm: Tensor, inputs: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        w_in, w_select, w_dt, w_out, taps, rates, vectors = (
            w.detach().contiguous() for w in weights
        )
        conv_bias, dt_bias, skip = vectors.numpy()
        (batch, length, width), lead, channels = inputs.shape, recent.shape[1], len(skip)
        rows = _rows(inputs.detach())
        history = torch.empty(batch, lead + rows.shape[1], channels)
        gate, out = torch.empty(batch, rows.shape[1], channels), torch.empty(rows.shape)
        states = torch.empty(batch, -(-length // CHUNK) + 1, *rates.shape)
        history[:, :lead], states[:, 0] = recent, ssm
        selecting = taps.numpy(), conv_bias, pack(w_select), pack(w_dt), dt_bias
        matrices = *map(pack, w_in.chunk(2)), pack(w_out)
        ctx.save_for_backward(w_in, w_select, w_dt, w_out)
        ctx.fixed, ctx.length = (selecting, rates.numpy(), skip), length
        ctx.arrays = rows, history.numpy(), gate.numpy(), states.numpy()
        work = partial(_kernels()[0], length, matrices, *ctx.fixed)
        parallel_map(work, *_groups(*ctx.arrays, out.numpy()))
        last = history[:, length : length + lead].clone(), states[:, -1].clone()
        return out[:, :length, :width], *last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_recent: Tensor, d_ssm: Tensor) -> tuple[Tensor, ...]:
        matrices, (selecting, rates, skip), length = ctx.saved_tensors, ctx.fixed, ctx.length
        (rows, history, _, _), lead = ctx.arrays, d_recent.shape[1]
        d_history, d_inputs = torch.zeros(history.shape), torch.empty(rows.shape)
        d_history[:, length : length + lead] = d_recent
        d_ssm = d_ssm.clone(memory_format=torch.contiguous_format)
        shares = _groups(
            *ctx.arrays, _rows(d_out), d_history.numpy(), d_ssm.numpy(), d_inputs.numpy()
        )
        shapes = [(round_up(m.shape[1], TILE_ROWS), round_up(len(m), PANEL)) for m in matrices]
        shapes += [selecting[0].shape, rates.shape, (3, len(skip))]
        sums = [torch.zeros(len(shares[0]), *shape) for shape in shapes]
        transposed = tuple(pack(matrix.T) for matrix in matrices)
        parallel_map(
            partial(_kernels()[1], length, transposed, *ctx.fixed),
            *shares,
            zip(*(d.numpy() for d in sums[:4]), strict=True),
            *(d.numpy() for d in sums[4:]),
        )
        totals = [d.sum(0) for d in sums]
        for place, matrix in enumerate(matrices):
            totals[place] = totals[place].T[: len(matrix), : matrix.shape[1]]
        return d_history[:, :lead], d_ssm, d_inputs[:, :length, : d_out.shape[2]], *totals


def compiled_mix(
    block: Any, recent: Tensor, ssm: Tensor, inputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A `MambaBlock`'s outputs, and its last `recent` and `ssm`. It can be differentiated once."""
    inner = len(block.D)

    def wide(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, -inner % PANEL))

    outputs, recent, ssm = _Scan.apply(
        wide(recent),
        wide(ssm.mT),
        inputs,
        torch.cat([wide(half.T).T for half in block.in_proj.weight.chunk(2)]),
        wide(block.x_proj.weight),
        wide(block.dt_proj.weight.T).T,
        wide(block.out_proj.weight),
        wide(block.conv1d.weight[:, 0].T),
        wide(-block.A_log.exp().T),
        wide(torch.stack([block.conv1d.bias, block.dt_proj.bias, block.D])),
    )
    return outputs, recent[..., :inner], ssm[..., :inner].mT
