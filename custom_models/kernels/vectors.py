"""A numba type for processor registers of floats, with its arithmetic, loads and stores.

numba's own vectoriser gives up on loops as short as a hidden layer, or with as many arrays as a
cell's gradient. Everything here is portable LLVM IR, so it runs on any processor that numba does.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

# The processor that numba compiles for: this one, unless its settings name another.
FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
LANES = 16 if "+avx512bw" in FEATURES else 8
I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)

# For kernels that allocate nothing: counting references to their arrays would take atomic
# instructions in the innermost loops.
bare = partial(njit, error_model="numpy", _nrt=False)


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.floats = ir.VectorType(ir.FloatType(), lanes)
        super().__init__(f"Vector{lanes}")


# A pair is two registers. Their instructions alternate, which hides the wait between each
# operation of a gate and the next.
vector, pair = VectorType(LANES), VectorType(2 * LANES)
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.floats))


def shuffle(builder: Any, values: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(values, values, ir.VectorType(I32, len(lanes))(list(lanes)))


def splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """Repeat a scalar in every lane; a vector passes through."""
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, value, I32(0)), [0] * lanes)


def address(builder: Any, array: Any, kind: Any, index: Any) -> Any:
    """Point at `array[*index]`, as a value of `kind`."""
    offset = index[0].type(0)
    for axis, position in enumerate(index):
        offset = builder.add(
            offset, builder.mul(position, builder.extract_value(array.strides, axis))
        )
    return cgutils.pointer_add(builder, array.data, offset, kind.as_pointer())


def call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def _define(operation: Any, instruction: str) -> None:
    results = {
        operands: kind
        for kind in (vector, pair)
        for operands in ((kind, kind), (kind, types.float32), (types.float32, kind))
    }
    type_callable(operation)(lambda _: lambda a, b: results.get((a, b)))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Fusing a multiply with an add is the only liberty taken: NaN still propagates.
        lanes = signature.return_type.floats.count
        values = (splat(builder, argument, lanes) for argument in arguments)
        return getattr(builder, instruction)(*values, flags=["contract"])

    for operands in results:
        lower_builtin(operation, *operands)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def clamp(typing_context: Any, values: Any, low: Any, high: Any) -> Any:
    """Bring `values` between `low` and `high`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, low, high = arguments
        for comparison, bound in (">", high), ("<", low):
            bounds = splat(builder, bound, values.type.count)
            values = builder.select(
                builder.fcmp_ordered(comparison, values, bounds), bounds, values
            )
        return values

    return values(values, types.float32, types.float32), generate


@intrinsic
def at_least(typing_context: Any, values: Any, bound: Any) -> Any:
    """1 in the lanes that reach `bound`, and 0 in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, lanes = arguments[0], arguments[0].type.count
        reached = builder.fcmp_ordered(">=", values, splat(builder, arguments[1], lanes))
        return builder.select(reached, values.type([1.0] * lanes), values.type(None))

    return values(values, types.float32), generate


@intrinsic
def magnitude(typing_context: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        return call(builder, f"llvm.fabs.v{kind.count}f32", kind, arguments[0])

    return values(values), generate


@intrinsic
def power_of_two(typing_context: Any, values: Any) -> Any:
    """The floats whose biased exponents are the lowest bits of `values`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        words = ir.VectorType(I32, kind.count)
        shifted = builder.shl(builder.bitcast(arguments[0], words), words([23] * kind.count))
        return builder.bitcast(shifted, kind)

    return values(values), generate


@intrinsic
def nonzero_bits(typing_context: Any, values: Any) -> Any:
    """An integer whose bit `i` is set if lane `i` is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        lanes = builder.fcmp_unordered("!=", arguments[0], kind(None))
        return builder.zext(builder.bitcast(lanes, ir.IntType(kind.count)), ir.IntType(64))

    return types.int64(values), generate


@intrinsic
def total(typing_context: Any, values: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{arguments[0].type.count}f32"
        zero = ir.FloatType()(-0.0)
        return call(builder, name, zero.type, zero, arguments[0], fastmath=["reassoc"])

    return types.float32(values), generate


def _access(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    """For `(array, index, count)`: the pointer, and the mask of the first `count` lanes."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    pointer = address(builder, array, kind, cgutils.unpack_tuple(builder, arguments[1]))
    lanes = ir.VectorType(I32, kind.count)(list(range(kind.count)))
    count = splat(builder, builder.trunc(arguments[2], I32), kind.count)
    return pointer, builder.icmp_signed("<", lanes, count)


def _loader(kind: VectorType) -> Any:
    @intrinsic
    def load(typing_context: Any, array: Any, index: Any, count: Any) -> Any:
        """Up to `count` floats or bytes along the last axis from `array[index]`, then zeros."""
        lanes, size = kind.floats.count, array.dtype.bitwidth // 8
        held, suffix = kind.floats, "f32"
        if array.dtype == types.uint8:
            held, suffix = ir.VectorType(ir.IntType(8), lanes), "i8"

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer, mask = _access(context, builder, signature, arguments, held)
            name = f"llvm.masked.load.v{lanes}{suffix}.p0"
            values = call(builder, name, held, pointer, I32(size), mask, held(None))
            return values if held is kind.floats else builder.uitofp(values, kind.floats)

        return kind(array, types.UniTuple(types.intp, array.ndim), types.intp), generate

    return load


load, load_pair = _loader(vector), _loader(pair)


@intrinsic
def store(typing_context: Any, array: Any, index: Any, count: Any, values: Any) -> Any:
    """Write up to `count` of `values` from `array[index]` on, rounded if it holds integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, suffix, lanes = arguments[3], "f32", arguments[3].type.count
        if isinstance(array.dtype, types.Integer):
            rounded = call(builder, f"llvm.rint.v{lanes}f32", values.type, values)
            bits, words = array.dtype.bitwidth, builder.fptosi(rounded, ir.VectorType(I32, lanes))
            values, suffix = (
                builder.trunc(words, ir.VectorType(ir.IntType(bits), lanes)),
                f"i{bits}",
            )
        pointer, mask = _access(context, builder, signature, arguments, values.type)
        # Masked stores are slow on processors without AVX-512.
        whole = builder.icmp_signed(">=", arguments[2], arguments[2].type(lanes))
        with builder.if_else(whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(values, pointer, align=1)
            with some_lanes:
                name = f"llvm.masked.store.v{lanes}{suffix}.p0"
                call(builder, name, ir.VoidType(), values, pointer, I32(1), mask)

    return types.void(array, types.UniTuple(types.intp, array.ndim), types.intp, values), generate


@njit(cache=True)
def scratch(rows: int, columns: int, dtype: Any) -> NDArray[Any]:
    """Zeros that start on a cache line."""
    flat = np.zeros(rows * columns + 64, dtype)
    first = -np.int64(flat.ctypes.data) % 64 // flat.itemsize
    return flat[first : first + rows * columns].reshape(rows, columns)
