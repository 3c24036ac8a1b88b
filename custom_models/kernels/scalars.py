"""Teaches numba the cells, so that their torch definitions compile as they stand."""

import hashlib
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import njit
from numba.extending import overload, register_jitable
from numpy.typing import NDArray

from rayexp.custom_models import cells

# Fusing a multiply with an add is the only liberty taken: NaN and infinity still propagate.
OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}

# numba's disk cache notices edits to a kernel's own file only, but its key includes the kernel's
# closure. Kernels close over this digest so that an edit to what they call recompiles them too.
SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in [Path(cells.__file__), *sorted(Path(__file__).parent.glob("*.py"))])
).hexdigest()

# tanh(x) = x P(x^2) / Q(x^2): a minimax fit on |x| <= 9, with relative error 2e-8 before rounding.
# Unlike the C library's tanh, it vectorises.
_LIMIT, _HALF = np.float32([9, 0.5])
_P1, _P2, _P3, _P4 = np.float32([1.338398034e-1, 3.49899616e-3, 2.06612641e-5, 1.341982438e-8])
_Q1, _Q2, _Q3, _Q4 = np.float32([4.671730182e-1, 2.589020668e-2, 3.291038516e-4, 7.804730312e-7])


@overload(torch.tanh, jit_options={**OPTIONS, "forceinline": True})
def _tanh(x):  # type: ignore[no-untyped-def]
    def tanh(x):  # type: ignore[no-untyped-def]
        x = _LIMIT if x > _LIMIT else x
        x = -_LIMIT if x < -_LIMIT else x
        u = x * x
        p = cells.ONE + u * (_P1 + u * (_P2 + u * (_P3 + u * _P4)))
        q = cells.ONE + u * (_Q1 + u * (_Q2 + u * (_Q3 + u * _Q4)))
        return x * p / q

    return tanh


@overload(torch.sigmoid, jit_options={**OPTIONS, "forceinline": True})
def _sigmoid(x):  # type: ignore[no-untyped-def]
    return lambda x: _HALF + _HALF * torch.tanh(_HALF * x)


for _, _function in inspect.getmembers(cells, inspect.isfunction):
    if _function.__module__ == cells.__name__:
        register_jitable(forceinline=True, **OPTIONS)(_function)


@njit(forceinline=True)
def read_gates(row: NDArray[np.float32], unit: Any, width: Any, gates: int) -> tuple[Any, ...]:
    """One unit's value in each gate's block of `row`, filled up to four with the first."""
    first = row[unit]
    return (
        first,
        row[unit + width] if gates > 1 else first,
        row[unit + width + width] if gates > 2 else first,
        row[unit + width + width + width] if gates > 3 else first,
    )
