"""The elementwise functions of a Mamba block, on vectors. Each is within 3e-7 of its value."""

from typing import Any

import numpy as np

from rayexp.custom_models.kernels.vectors import bare, clamp, magnitude, power_of_two

ONE, HALF, TWO, LOG2_E = np.array([1, 0.5, 2, np.log2(np.e)], "f")
# Adding this rounds to a whole number, and leaves it in the lowest bits as a float's exponent.
_ROUNDER = np.float32(3 * 2**22 + 127)
_LIMIT = np.float32(60)  # so that products stay clear of denormal numbers
# (2^x - 1) / x on [-1/2, 1/2], interpolated at Chebyshev points.
_E0, _E1, _E2, _E3, _E4 = (
    np.polynomial.Chebyshev.interpolate(
        lambda x: np.log(2) * np.exp2(x / 2) * np.sinc(1j * x * np.log(2) / (2 * np.pi)).real,
        4,
        (-0.5, 0.5),
    )
    .convert(kind=np.polynomial.Polynomial)
    .coef.astype("f")
)
_L1, _L2, _L3, _L4, _L5, _L6 = (2 / np.arange(3, 15, 2)).astype("f")


@bare(forceinline=True)
def exp2(x: Any) -> Any:
    x = clamp(x, -_LIMIT, _LIMIT)
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    return power_of_two(rounded) * (ONE + f * (_E0 + f * (_E1 + f * (_E2 + f * (_E3 + f * _E4)))))


@bare(forceinline=True)
def sigmoid(x: Any) -> Any:
    return ONE / (ONE + exp2(-LOG2_E * x))


@bare(forceinline=True)
def silu(x: Any) -> Any:
    return x * sigmoid(x)


@bare(forceinline=True)
def silu_slope(x: Any) -> Any:
    share = sigmoid(x)
    return share * (ONE + x * (ONE - share))


@bare(forceinline=True)
def softplus(x: Any) -> Any:
    """max(x, 0) + log(1 + e), for e = exp(-|x|), by the series of 2 artanh(e / (2 + e))."""
    e = exp2(-LOG2_E * magnitude(x))
    z = e / (TWO + e)
    w = z * z
    series = TWO + w * (_L1 + w * (_L2 + w * (_L3 + w * (_L4 + w * (_L5 + w * _L6)))))
    return HALF * (x + magnitude(x)) + z * series
