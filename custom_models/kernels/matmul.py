"""A small matrix product for use inside numba kernels.

A recurrent step multiplies a few rows by the same weights thousands of times. BLAS would repack
the weights at every call, so `pack` lays them out once, as panels of columns, and `affine` keeps
a tile of results in vector registers. The tile is portable LLVM IR: numba's loop vectoriser does
not block registers by itself. Each row's result is independent of the other rows.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

LANES = 16 if binding.get_host_cpu_features().get("avx512bw") else 8
TILE_ROWS = 4
PANEL = 2 * LANES


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad(values: torch.Tensor) -> NDArray[Any]:
    """Extend the last axis with zeros, to whole panels."""
    return torch.nn.functional.pad(values, (0, -values.shape[-1] % PANEL)).contiguous().numpy()


def pack(weight: torch.Tensor) -> NDArray[Any]:
    """Lay out `[..., outputs, inputs]` as `[..., panels, inputs, PANEL]`.

    Int16 weights go in pairs of inputs, as `[..., panels, inputs / 2, 2 * PANEL]`, which is the
    order that a processor's multiply-and-add-pairs instruction reads.
    """
    group = 4 // weight.element_size()
    *batch, outputs, inputs = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -inputs % group, 0, -outputs % PANEL))
    words = padded.contiguous().view(torch.int32).reshape(*batch, -1, PANEL, -(-inputs // group))
    return words.transpose(-1, -2).contiguous().view(weight.dtype).numpy()


@intrinsic
def _tile(  # type: ignore[no-untyped-def]
    typing_context, rows, row, panels, panel, scale, bias, out
):
    """Fill `TILE_ROWS` rows and one panel of `affine`'s result."""
    signature = types.void(rows, types.intp, panels, types.intp, types.float32, bias, out)
    integer = rows.dtype == types.int16
    i32, floats = ir.IntType(32), ir.VectorType(ir.FloatType(), LANES)
    words = ir.VectorType(i32, LANES) if integer else floats
    shorts, widened = ir.VectorType(ir.IntType(16), PANEL), ir.VectorType(i32, PANEL)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, row, _, panel, scale, _, _ = arguments
        rows, panels, bias, out = (
            context.make_array(signature.args[i])(context, builder, arguments[i])
            for i in (0, 2, 5, 6)
        )

        def address(array: Any, kind: Any, *index: Any, skip: Any = 0) -> Any:
            """Point at `array[index]` plus `skip` 4-byte words."""
            offset = builder.mul(row.type(skip) if isinstance(skip, int) else skip, row.type(4))
            for axis, position in enumerate(index):
                stride = builder.extract_value(array.strides, axis)
                offset = builder.add(offset, builder.mul(position, stride))
            return cgutils.pointer_add(builder, array.data, offset, kind.as_pointer())

        def shuffle(vector: Any, lanes: Any) -> Any:
            return builder.shuffle_vector(vector, vector, ir.VectorType(i32, LANES)(list(lanes)))

        def splat(scalar: Any) -> Any:
            empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
            return shuffle(builder.insert_element(empty, scalar, i32(0)), [0] * LANES)

        def multiply_add(a: Any, b: Any, total: Any) -> Any:
            if total.type == floats:
                return builder.fadd(builder.fmul(a, b, flags=["contract"]), total, flags=["contract"])
            product = builder.mul(*(builder.sext(builder.bitcast(v, shorts), widened) for v in (a, b)))
            pairs = builder.add(*(shuffle(product, range(first, PANEL, 2)) for first in (0, 1)))
            return builder.add(total, pairs)

        tile = [builder.add(row, row.type(i)) for i in range(TILE_ROWS)]
        sums = [[cgutils.alloca_once_value(builder, words(None)) for _ in (0, 1)] for _ in tile]
        with cgutils.for_range(builder, builder.extract_value(panels.shape, 1)) as loop:
            weights = [
                builder.load(address(panels, words, panel, loop.index, skip=half), align=4)
                for half in (0, LANES)
            ]
            for index, totals in zip(tile, sums, strict=True):
                value = builder.load(address(rows, words.element, index, skip=loop.index), align=4)
                for weight, total in zip(weights, totals, strict=True):
                    builder.store(multiply_add(splat(value), weight, builder.load(total)), total)

        for index, totals in zip(tile, sums, strict=True):
            for half, total in zip((0, LANES), totals, strict=True):
                column = builder.add(builder.mul(panel, row.type(PANEL)), row.type(half))
                result = builder.load(total)
                result = builder.sitofp(result, floats) if integer else result
                offset = builder.load(address(bias, floats, skip=column), align=4)
                target = address(out, floats, index, skip=column)
                builder.store(multiply_add(result, splat(scale), offset), target, align=4)

    return signature, generate


@njit(forceinline=True)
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
