"""A stack of unpadded convolutions with ReLUs, on frames of bytes, and its gradient.

A few frames at a time go through every layer, so they stay in cache. Pictures are flat, with
channels last. Each frame's result is independent of the other frames.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.matmul import PANEL, add_outer, affine, pack, pad
from rayexp.custom_models.kernels.threads import parallel_map
from rayexp.custom_models.kernels.vectors import LANES, at_least, bare, clamp, load, scratch, store

Floats = NDArray[np.float32]
Shape = tuple[int, int, int, int]  # the input's side and channels; the kernel's side and stride

PIXEL_SCALE, PIXEL_OFFSET = 1 / 128, -1.0
_ROWS = 64  # output pixels whose patches are gathered at a time
_CHUNK, _PART = 16, 128  # frames that pass the layers together, and that a thread takes


class Layer(NamedTuple):
    shape: Shape
    weight: Tensor  # [outputs, patch]
    panels: Floats
    bias: Floats

    @property
    def size(self) -> int:
        side, _, kernel, stride = self.shape
        return ((side - kernel) // stride + 1) ** 2 * len(self.weight)


def layers_of(side: int, strides: Sequence[int], weights: Sequence[Tensor]) -> list[Layer]:
    """From each `Conv2d`'s weight and bias in turn."""
    layers = []
    for stride, weight, bias in zip(strides, weights[::2], weights[1::2], strict=True):
        flat, kernel = weight.detach().permute(0, 2, 3, 1).flatten(1), weight.shape[2]
        layers.append(
            Layer((side, weight.shape[1], kernel, stride), flat, pack(flat), pad(bias.data))
        )
        side = (side - kernel) // stride + 1
    return layers


def activations(layers: Sequence[Layer], frames: NDArray[np.uint8]) -> list[Floats]:
    """Each layer's output, a row for each frame. Values past a frame's picture are ignored."""
    forward = _kernels()[0]
    values: list[Any] = [frames, *(np.empty((len(frames), a.size), np.float32) for a in layers)]
    for first in range(0, len(frames), _CHUNK):
        chunk = [array[first : first + _CHUNK] for array in values]
        for layer, inputs, out in zip(layers, chunk, chunk[1:], strict=False):
            rows = out.reshape(-1, len(layer.weight))
            forward(inputs, layer.shape, layer.panels, layer.bias, rows)
    return values[1:]


class Convolve(torch.autograd.Function):
    """`apply(frames, side, strides, *weights)` is the last of `activations`."""

    @staticmethod
    def forward(ctx: Any, frames: Tensor, side: int, strides: list[int], *weights: Tensor) -> Any:
        ctx.layers, ctx.shapes = layers_of(side, strides, weights), [w.shape for w in weights[::2]]
        ctx.frames = [part.numpy() for part in frames.contiguous().split(_PART)]
        ctx.values = parallel_map(partial(activations, ctx.layers), ctx.frames)
        return torch.from_numpy(np.concatenate([values[-1] for values in ctx.values]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        transposed = [pack(layer.weight.T) for layer in ctx.layers]
        gradients = [part.numpy() for part in gradient.contiguous().split(_PART)]
        work = partial(_weight_gradients, ctx.layers, transposed)
        parts = parallel_map(work, ctx.frames, ctx.values, gradients)
        found = []
        for k, (outputs, channels, *kernel) in enumerate(ctx.shapes):
            weight, bias = (torch.from_numpy(sum(p[k][i] for p in parts)) for i in range(2))
            found += [weight[:, :outputs].view(*kernel, channels, -1).permute(3, 2, 0, 1)]
            found += [bias[:outputs]]
        return None, None, None, *found


def _weight_gradients(
    layers: list[Layer], transposed: list[Floats], frames: Any, values: list[Any], gradient: Floats
) -> list[tuple[Floats, Floats]]:
    backward = _kernels()[1]
    sums = [
        (scratch(a.weight.shape[1], len(a.bias), np.float32), np.zeros_like(a.bias)) for a in layers
    ]
    for first in range(0, len(frames), _CHUNK):
        *chunk, d_out = (array[first : first + _CHUNK] for array in (frames, *values, gradient))
        for k, layer in reversed(list(enumerate(layers))):
            d_inputs = np.zeros(chunk[k].shape if k else (0, 0), np.float32)
            rows = (array.reshape(-1, len(layer.weight)) for array in (chunk[k + 1], d_out))
            backward(chunk[k], layer.shape, transposed[k], *rows, d_inputs, *sums[k])
            d_out = d_inputs
    return sums


@bare()
def _corners(shape: Shape, first: int, count: int, out: NDArray[np.int64]) -> None:
    """For output pixels from number `first` on: the frame, and where in it their patch begins."""
    side, channels, kernel, stride = shape
    steps = (side - kernel) // stride + 1
    frame, y, x = first // steps**2, first // steps % steps, first % steps
    for i in range(count):
        out[i, 0], out[i, 1] = frame, (y * side + x) * stride * channels
        x += 1
        if x == steps:
            x, y = 0, y + 1
            if y == steps:
                y, frame = 0, frame + 1


@bare()
def _gather(
    inputs: NDArray[Any], shape: Shape, corners: NDArray[np.int64], count: int, patches: Floats
) -> None:
    side, channels, kernel, _ = shape
    span, pixels = kernel * channels, inputs.itemsize == 1
    for i in range(count):
        for row in range(kernel):
            frame, start = corners[i, 0], corners[i, 1] + row * side * channels
            for j in range(0, span, LANES):
                values = load(inputs, (frame, start + j), span - j)
                if pixels:
                    values = values * np.float32(PIXEL_SCALE) + np.float32(PIXEL_OFFSET)
                store(patches, (i, row * span + j), LANES, values)


@cache
def _kernels() -> tuple[Callable[..., None], Callable[..., None]]:
    digest = SOURCE_DIGEST

    @njit(cache=True, nogil=True)
    def forward(
        inputs: NDArray[Any], shape: Shape, panels: Floats, bias: Floats, out: Floats
    ) -> None:
        _ = digest
        corners, width = np.empty((_ROWS, 2), np.int64), out.shape[1]
        rows = min(_ROWS, (len(out) + 3) // 4 * 4)
        patches = scratch(rows, panels.shape[1] + LANES, np.float32)
        summed = scratch(rows, len(bias), np.float32)
        for first in range(0, len(out), _ROWS):
            count = min(_ROWS, len(out) - first)
            _corners(shape, first, count, corners)
            _gather(inputs, shape, corners, count, patches)
            affine(patches, count, panels, 1.0, bias, summed)
            for i in range(count):
                for j in range(0, width, LANES):
                    value = clamp(load(summed, (i, j), LANES), 0.0, np.inf)
                    store(out, (first + i, j), width - j, value)

    @njit(cache=True, nogil=True)
    def backward(
        inputs: NDArray[Any],
        shape: Shape,
        transposed: Floats,
        out: Floats,
        d_out: Floats,
        d_inputs: Floats,
        d_weight: Floats,
        d_bias: Floats,
    ) -> None:
        """Add to `d_weight`, which is transposed, to `d_bias`, and to any `d_inputs`."""
        _ = digest
        side, channels, kernel, _stride = shape
        corners, width, span = np.empty((_ROWS, 2), np.int64), out.shape[1], kernel * channels
        rows, columns = min(_ROWS, (len(out) + 3) // 4 * 4), len(transposed) * PANEL
        patches = scratch(rows, columns + LANES, np.float32)
        d_summed = scratch(rows, len(d_bias), np.float32)
        no_bias = scratch(1, columns, np.float32)[0]
        for first in range(0, len(out), _ROWS):
            count = min(_ROWS, len(out) - first)
            for i in range(count):
                for j in range(0, width, LANES):
                    passed = at_least(load(out, (first + i, j), width - j), 1e-37)
                    gradient = load(d_out, (first + i, j), width - j)
                    store(d_summed, (i, j), LANES, passed * gradient)
            _corners(shape, first, count, corners)
            _gather(inputs, shape, corners, count, patches)
            add_outer(patches, d_summed, count, d_weight, d_bias)
            if not len(d_inputs):
                continue
            affine(d_summed, count, transposed, 1.0, no_bias, patches)
            for i in range(count):
                for row in range(kernel):
                    frame, start = corners[i, 0], corners[i, 1] + row * side * channels
                    for j in range(0, span, LANES):
                        before = load(d_inputs, (frame, start + j), span - j)
                        added = load(patches, (i, row * span + j), LANES)
                        store(d_inputs, (frame, start + j), span - j, before + added)

    return forward, backward
