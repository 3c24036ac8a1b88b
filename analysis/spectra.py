"""Eigenvalues along a driven orbit: of the whole period (Floquet), and of each step."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayexp.analysis.driven import floquet_multipliers
from rayexp.custom_models.cores import Core

Spectrum = NDArray[np.complex128]


def multipliers(core: Core, states: Tensor, inputs: Tensor, *, by_real: bool = False) -> Spectrum:
    """The eigenvalues of the Jacobian of these steps together, largest first.

    A linear core's Jacobian is triangular, so they are its diagonal. Past 512 dimensions, any
    other core gives six: those of the largest magnitude or, with `by_real`, real part.
    """
    values: Spectrum | None
    if core.linear:
        values = core.kept(states, inputs).double().prod(0).numpy(force=True).astype(complex)
    else:

        def step(state: Tensor, seen: Tensor) -> Tensor:
            return core(state, seen)[1]

        values = floquet_multipliers(step, states, inputs, "LR" if by_real else "LM")
    if values is None:
        raise FloatingPointError("The Jacobian along an orbit is not finite.")
    return values[np.argsort(-(values.real if by_real else np.abs(values)), kind="stable")]


def step_spectra(core: Core, states: Tensor, inputs: Tensor) -> NDArray[np.float64]:
    """The real parts of each step's J - I (Appendix C), as `[steps, eigenvalues]`, falling."""
    steps = zip(torch.split(states, 1), torch.split(inputs, 1), strict=True)
    return np.stack([multipliers(core, *step, by_real=True).real - 1 for step in steps])
