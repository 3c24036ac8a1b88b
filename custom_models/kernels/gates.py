"""Teaches numba the cells, so that their torch definitions compile as they stand, on vectors."""

import inspect
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import overload, register_jitable
from numpy.typing import NDArray

from rayexp.custom_models import cells
from rayexp.custom_models.kernels.vectors import LANES, clamp, load, load_pair, store

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit on |x| <= 9, with relative error 2e-8 before rounding.
_LIMIT, _HALF = np.array([9, 0.5], "f")
_P1, _P2, _P3, _P4 = np.array([1.338398034e-1, 3.49899616e-3, 2.06612641e-5, 1.341982438e-8], "f")
_Q1, _Q2, _Q3, _Q4 = np.array([4.671730182e-1, 2.589020668e-2, 3.291038516e-4, 7.804730312e-7], "f")


@overload(torch.tanh, jit_options={"forceinline": True})
def _tanh(x):  # type: ignore[no-untyped-def]
    def tanh(x):  # type: ignore[no-untyped-def]
        x = clamp(x, -_LIMIT, _LIMIT)
        u = x * x
        p = cells.ONE + u * (_P1 + u * (_P2 + u * (_P3 + u * _P4)))
        q = cells.ONE + u * (_Q1 + u * (_Q2 + u * (_Q3 + u * _Q4)))
        return x * p / q

    return (lambda x: np.tanh(x)) if x == types.float64 else tanh


@overload(torch.sigmoid, jit_options={"forceinline": True})
def _sigmoid(x):  # type: ignore[no-untyped-def]
    return lambda x: _HALF + _HALF * torch.tanh(_HALF * x)


for _, _function in inspect.getmembers(cells, inspect.isfunction):
    if _function.__module__ == cells.__name__:
        register_jitable(forceinline=True)(_function)


def _gate_reader(load: Any, lanes: int) -> Any:
    @njit(forceinline=True)
    def read(
        array: NDArray[np.float32], row: int, unit: int, width: int, gates: int
    ) -> tuple[Any, ...]:
        """A vector of units from each gate's block of a row, filled up to four with the first.

        The row needs a vector's room after its last block.
        """
        first = load(array, (row, unit), lanes)
        return (
            first,
            load(array, (row, unit + width), lanes) if gates > 1 else first,
            load(array, (row, unit + 2 * width), lanes) if gates > 2 else first,
            load(array, (row, unit + 3 * width), lanes) if gates > 3 else first,
        )

    return read


read_gates, read_gate_pairs = _gate_reader(load, LANES), _gate_reader(load_pair, 2 * LANES)


@njit(forceinline=True)
def write_gates(
    array: NDArray[np.float32], row: int, unit: int, width: int, gates: int, values: Any
) -> None:
    for gate in range(gates):
        store(array, (row, unit + gate * width), width - unit, values[gate])
