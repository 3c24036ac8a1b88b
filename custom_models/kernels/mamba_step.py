"""One step of many trials of a Mamba policy, under one set of weights or a population of them."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.mamba_parts import LOG2_E, exp2, silu, softplus
from rayexp.custom_models.kernels.matmul import PANEL, pad
from rayexp.custom_models.kernels.step import BLOCK, Layer, apply, choose, encode, float_layer
from rayexp.custom_models.kernels.vectors import LANES, bare, load, load_pair, scratch, store, total

D_STATE, NORM_EPSILON = 16, 1e-5
_load_state = load if LANES == D_STATE else load_pair

Floats = NDArray[np.float32]


def mamba_layers(weights: Mapping[str, Tensor]) -> tuple[Any, ...]:
    """The kernel's arguments after the encoder, from a population's weights by name."""

    def mixer(name: str) -> Tensor:
        return weights[f"core.mixer.{name}"]

    def unbiased(weight: Tensor) -> Layer:
        return float_layer(weight, torch.zeros(weight.shape[:2]))

    # Each norm's gain is folded into the matrix that follows it.
    gain, last_gain = weights["core.norm.weight"][:, None], weights["core.norm_f.weight"][:, None]
    vectors = [
        mixer("conv1d.weight")[:, :, 0],
        mixer("conv1d.bias")[..., None],
        mixer("D")[..., None],
    ]
    return (
        float_layer(weights["core.embedding.weight"], weights["core.embedding.bias"]),
        unbiased(mixer("in_proj.weight") * gain),
        unbiased(mixer("x_proj.weight")),
        float_layer(mixer("dt_proj.weight"), mixer("dt_proj.bias")),
        unbiased(mixer("out_proj.weight")),
        float_layer(weights["head.weight"] * last_gain, weights["head.bias"]),
        pad(torch.cat(vectors, -1).mT),
        (-float(LOG2_E) * mixer("A_log").exp()).contiguous().numpy(),
    )


@bare()
def _normalise(rows: Floats, count: int, width: int, out: Floats) -> None:
    for i in range(count):
        squares = load(rows, (i, 0), 0)
        for j in range(0, width, LANES):
            squares = squares + load(rows, (i, j), LANES) * load(rows, (i, j), LANES)
        scale = np.float32(1) / np.sqrt(
            total(squares) / np.float32(width) + np.float32(NORM_EPSILON)
        )
        for j in range(0, width, LANES):
            store(out, (i, j), LANES, scale * load(rows, (i, j), LANES))


@cache
def mamba_step_kernel() -> Callable[..., None]:
    """Like `step_kernel`, for `MambaCore`."""
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True, error_model="numpy")
    def step(
        inputs: Floats,
        state: Floats,
        active: NDArray[np.bool_],
        encoder: Layer | None,
        embedding: Layer,
        in_proj: Layer,
        x_proj: Layer,
        dt_proj: Layer,
        out_proj: Layer,
        head: Layer,
        vectors: Floats,
        rates: Floats,
        out: Floats,
    ) -> None:
        """`vectors` are the convolution's taps, its bias and D. `rates` are in powers of 2."""
        _ = digest
        (members, inner, _size), recent = rates.shape, vectors.shape[1] - 3
        trials, width, rank = len(state) // members, in_proj[0].shape[2], dt_proj[0].shape[2]
        chosen = np.empty(BLOCK, np.int64)

        def rows(layer: Layer) -> Floats:
            # The spare panel also keeps rows from falling on the same cache sets.
            return scratch(BLOCK, layer[2].shape[1] + PANEL, np.float32)

        seen = scratch(BLOCK, (inputs.shape[1] // LANES + 1) * LANES, np.float32)
        encoded = seen if encoder is None else rows(encoder)
        embedded, normed, projected = rows(embedding), rows(embedding), rows(in_proj)
        selected, dt, x, y = rows(x_proj), rows(dt_proj), rows(dt_proj), rows(dt_proj)
        readings = rows(head)

        for member in range(members):
            trial, end = member * trials, (member + 1) * trials
            while trial < end:
                trial, count = choose(active, trial, end, chosen)
                encode(inputs, chosen, count, encoder, member, seen, encoded)
                apply(embedding, member, encoded, count, embedded)
                _normalise(embedded, count, width, normed)
                apply(in_proj, member, normed, count, projected)
                for i in range(count):
                    row = chosen[i]
                    for j in range(0, inner, LANES):
                        later = load(projected, (i, j), inner - j)
                        summed = later * load(vectors, (member, recent, j), LANES)
                        for k in range(recent - 1, -1, -1):
                            earlier = load(state, (row, k * inner + j), inner - j)
                            summed = summed + earlier * load(vectors, (member, k, j), LANES)
                            store(state, (row, k * inner + j), inner - j, later)
                            later = earlier
                        summed = summed + load(vectors, (member, recent + 1, j), LANES)
                        store(x, (i, j), LANES, silu(summed))
                apply(x_proj, member, x, count, selected)
                apply(dt_proj, member, selected, count, dt)
                for i in range(count):
                    for j in range(0, inner, LANES):
                        step_size = softplus(load(dt, (i, j), LANES))
                        store(dt, (i, j), LANES, step_size)
                        store(y, (i, j), LANES, step_size * load(x, (i, j), LANES))
                for i in range(count):
                    row, write = chosen[i], _load_state(selected, (i, rank), D_STATE)
                    read = _load_state(selected, (i, rank + D_STATE), D_STATE)
                    for channel in range(inner):
                        place, own = (row, recent * inner + channel * D_STATE), np.uint64(channel)
                        decay = exp2(dt[i, own] * _load_state(rates, (member, channel, 0), D_STATE))
                        new = decay * _load_state(state, place, D_STATE) + y[i, own] * write
                        store(state, place, D_STATE, new)
                        y[i, own] = total(new * read)
                for i in range(count):
                    for j in range(0, inner, LANES):
                        skipped = load(vectors, (member, recent + 2, j), LANES) * load(
                            x, (i, j), LANES
                        )
                        opening = silu(load(projected, (i, inner + j), LANES))
                        store(y, (i, j), LANES, (load(y, (i, j), LANES) + skipped) * opening)
                apply(out_proj, member, y, count, normed)
                for i in range(count):
                    for j in range(0, width, LANES):
                        both = load(embedded, (i, j), LANES) + load(normed, (i, j), LANES)
                        store(embedded, (i, j), LANES, both)
                _normalise(embedded, count, width, normed)
                apply(head, member, normed, count, readings)
                for i in range(count):
                    for k in range(out.shape[1]):
                        out[chosen[i], k] = readings[i, k]

    return step
