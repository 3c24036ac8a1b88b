"""Standard normal noise, in loops that vectorise: xoshiro128++ streams, and Box-Muller.

A step of the spiking network takes less time than NumPy needs to draw its noise.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.kernels.vectors import bare

STREAMS = 256
_SLACK = 32  # a vector may be read past the last value
u32, i32, f32 = np.uint32, np.int32, np.float32


class Noise(NamedTuple):
    streams: NDArray[np.uint32]  # four words for each generator
    values: NDArray[np.float32]
    used: NDArray[np.int64]  # one number: how many of `values` were handed out


def new_noise(random: np.random.Generator, neurons: int) -> Noise:
    size = -(-5 * neurons // (2 * STREAMS)) * 2 * STREAMS
    streams = random.integers(2**32, size=4 * STREAMS, dtype=u32)
    return Noise(streams, np.zeros(size + _SLACK, f32), np.array([size]))


@bare(forceinline=True)
def draw(
    streams: NDArray[np.uint32], values: NDArray[np.float32], used: NDArray[np.int64], count: int
) -> int:
    """The place in `values` of `count` unused normals."""
    if used[0] + count > len(values) - _SLACK:
        _refill(streams, values)
        used[0] = 0
    used[0] += count
    return used[0] - count


@bare(fastmath={"contract", "nnan", "ninf", "nsz"})
def _refill(streams: NDArray[np.uint32], values: NDArray[np.float32]) -> None:
    for block in range(len(values) // (2 * STREAMS)):
        out = values[block * 2 * STREAMS :]
        for lane in range(STREAMS):
            a, b = streams[lane], streams[lane + STREAMS]
            c, d = streams[lane + 2 * STREAMS], streams[lane + 3 * STREAMS]
            first, a, b, c, d = _xoshiro(a, b, c, d)
            second, a, b, c, d = _xoshiro(a, b, c, d)
            streams[lane], streams[lane + STREAMS] = a, b
            streams[lane + 2 * STREAMS], streams[lane + 3 * STREAMS] = c, d
            # 31 bits for the radius, so that the tails reach 6.6 standard deviations.
            uniform = (f32(i32(first >> u32(1))) + f32(0.5)) * f32(2.0**-31)
            radius = np.sqrt(f32(-2) * _log(uniform))
            sine, cosine = _sine_and_cosine(f32(i32(second)) * f32(np.pi / 2**32))
            # The angle covers half a turn, and is doubled.
            out[lane] = radius * (cosine * cosine - sine * sine)
            out[lane + STREAMS] = radius * (sine + sine) * cosine


@bare(inline="always")
def _xoshiro(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    total = u32(a + d)
    result = u32((u32(total << u32(7)) | u32(total >> u32(25))) + a)
    c, d = u32(c ^ a), u32(d ^ b)
    rotated = u32(u32(d << u32(11)) | u32(d >> u32(21)))
    return result, u32(a ^ d), u32(b ^ c), u32(c ^ u32(b << u32(9))), rotated


@bare(inline="always")
def _log(x: Any) -> Any:
    """log(m 2^e), with m between √½ and √2, by the series of 2 artanh((m - 1) / (m + 1))."""
    bits = f32(x).view(i32)
    exponent = i32(i32(bits - i32(0x3F3504F3)) >> i32(23))
    mantissa = i32(bits - i32(exponent << i32(23))).view(f32)
    z = (mantissa - f32(1)) / (mantissa + f32(1))
    w = z * z
    return f32(exponent) * f32(np.log(2)) + z * (
        f32(2) + w * (f32(2 / 3) + w * (f32(2 / 5) + w * f32(2 / 7)))
    )


@bare(inline="always")
def _sine_and_cosine(x: Any) -> tuple[Any, Any]:
    """Taylor's series, within 4e-6 up to a quarter turn."""
    w = x * x
    sine = f32(1 / 120) + w * (f32(-1 / 5040) + w * f32(1 / 362880))
    cosine = f32(1 / 24) + w * (f32(-1 / 720) + w * (f32(1 / 40320) + w * f32(-1 / 3628800)))
    return x * (f32(1) + w * (f32(-1 / 6) + w * sine)), f32(1) + w * (f32(-0.5) + w * cosine)
