"""A small matrix product for use inside numba kernels.

A recurrent step multiplies a few rows by the same weights thousands of times. BLAS would repack
the weights at every call, so `pack` lays them out once, as panels of columns, and `affine` keeps
a tile of results in vector registers. Each row's result is independent of the other rows.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from rayexp.custom_models.kernels.vectors import (
    FEATURES,
    FLOATS,
    I32,
    LANES,
    address,
    bare,
    call,
    load,
    shuffle,
    splat,
    store,
)

TILE_ROWS = 4
PANEL = 2 * LANES
_PREFETCH_BYTES = 8192  # the weights of a population outgrow the cache, and are read in order
# Holds an 8-bit number: in a byte where the processor can multiply those, with the same results.
SMALL_INTEGER = np.int8 if {"+avx512vnni", "+avxvnni"} & set(FEATURES) else np.int16


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad(values: torch.Tensor) -> NDArray[Any]:
    """Extend the last axis with zeros, to whole panels."""
    return torch.nn.functional.pad(values, (0, -values.shape[-1] % PANEL)).contiguous().numpy()


def pack(weight: torch.Tensor) -> NDArray[Any]:
    """Lay out `[..., outputs, inputs]` as `[..., panels, inputs, PANEL]`.

    Integer weights go in groups of inputs that fill 32 bits, as `[..., panels, inputs / group,
    group * PANEL]`, which is the order that a processor's dot-product instructions read.
    """
    group = 4 // weight.element_size()
    *batch, outputs, inputs = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -inputs % group, 0, -outputs % PANEL))
    words = padded.contiguous().view(torch.int32).reshape(*batch, -1, PANEL, -(-inputs // group))
    return words.transpose(-1, -2).contiguous().view(weight.dtype).numpy()


def _multiply_add(builder: Any, group: int, a: Any, b: Any, total: Any) -> Any:
    """`total + a * b`, where a 32-bit lane holds a `group`: one float, two shorts or four bytes."""
    if group == 1:
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), total, flags=["contract"])
    parts = ir.VectorType(ir.IntType(32 // group), group * LANES)
    a, b = builder.bitcast(a, parts), builder.bitcast(b, parts)
    if group == 4:  # `a` is unsigned
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", total.type, total, a, b)
    product = builder.mul(*(builder.sext(v, ir.VectorType(I32, PANEL)) for v in (a, b)))
    pairs = (shuffle(builder, product, range(first, PANEL, 2)) for first in (0, 1))
    return builder.add(total, builder.add(*pairs))


@intrinsic
def _tile(
    typing_context: Any,
    rows: Any,
    row: Any,
    panels: Any,
    panel: Any,
    scale: Any,
    bias: Any,
    out: Any,
) -> Any:
    """Fill `TILE_ROWS` rows and one panel of `affine`'s result. `bias` may have a row for each."""
    group = 32 // panels.dtype.bitwidth
    integer = group > 1
    words = ir.VectorType(I32, LANES) if integer else FLOATS

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, row, _, panel, scale, _, _ = arguments
        rows, panels, bias, out = (
            context.make_array(signature.args[i])(context, builder, arguments[i])
            for i in (0, 2, 5, 6)
        )

        def read(array: Any, kind: Any, *index: Any) -> Any:
            return builder.load(address(builder, array, kind, index), align=4)

        number, halves = row.type, (0, LANES)
        tile = [builder.add(row, number(i)) for i in range(TILE_ROWS)]
        sums = [[cgutils.alloca_once_value(builder, words(None)) for _ in halves] for _ in tile]
        with cgutils.for_range(builder, builder.extract_value(panels.shape, 1)) as loop:
            places = [
                address(builder, panels, words, (panel, loop.index, number(h * group)))
                for h in halves
            ]
            weights = [builder.load(place, align=4) for place in places]
            for place in places[:: 16 // LANES]:  # one for each cache line
                ahead = cgutils.pointer_add(
                    builder, place, number(_PREFETCH_BYTES), cgutils.voidptr_t
                )
                call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(2), I32(1))
            for index, totals in zip(tile, sums, strict=True):
                column = builder.mul(loop.index, number(group))
                value = splat(builder, read(rows, words.element, index, column))
                for weight, total in zip(weights, totals, strict=True):
                    builder.store(
                        _multiply_add(builder, group, value, weight, builder.load(total)), total
                    )

        for index, totals in zip(tile, sums, strict=True):
            for half, total in zip(halves, totals, strict=True):
                place = index, builder.add(builder.mul(panel, number(PANEL)), number(half))
                result = builder.load(total)
                result = builder.sitofp(result, FLOATS) if integer else result
                offset = read(bias, FLOATS, *place[-signature.args[5].ndim :])
                result = _multiply_add(builder, 1, result, splat(builder, scale), offset)
                builder.store(result, address(builder, out, FLOATS, place), align=4)

    return types.void(rows, types.intp, panels, types.intp, types.float32, bias, out), generate


@bare()
def affine(
    rows: NDArray[Any],
    count: int,
    panels: NDArray[Any],
    scale: float,
    bias: NDArray[np.float32],
    out: NDArray[np.float32],
) -> None:
    """Set `out[:count] = scale * rows[:count] @ weight.T + bias`, for `panels = pack(weight)`.

    Nothing is bounds-checked: `rows` and `out` must have room for `count` rounded up to
    `TILE_ROWS`, and `bias` and `out` for whole panels.
    """
    for panel in range(panels.shape[0]):
        for row in range(0, count, TILE_ROWS):
            _tile(rows, row, panels, panel, scale, bias, out)


@njit
def add_outer(
    inputs: NDArray[np.float32],
    gradients: NDArray[np.float32],
    count: int,
    weight: NDArray[np.float32],
    bias: NDArray[np.float32],
) -> None:
    """Add the gradients of an affine map's transposed `weight` and its `bias`.

    They come from the first `count` rows of its `inputs` and of its outputs' `gradients`, which
    must be whole panels. `weight` must be whole tiles, with no more rows than `inputs` has columns.
    """
    panels = gradients.reshape(len(gradients), -1, PANEL)[:count].transpose(1, 0, 2)
    by_column = inputs.T
    for panel in range(len(bias) // PANEL):
        for row in range(0, len(weight), TILE_ROWS):
            _tile(by_column, row, panels, panel, 1.0, weight, weight)
    for row in range(count):
        for j in range(0, len(bias), LANES):
            store(bias, (j,), LANES, load(bias, (j,), LANES) + load(gradients, (row, j), LANES))
