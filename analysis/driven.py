"""The cycle of any map, with its Floquet multipliers."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse.linalg import LinearOperator, eigs
from torch import Tensor

from rayexp.analysis.cycles import Status, find_closures, minimal_period, status, transients
from rayexp.analysis.systems import Driven, StepFunction, checked_start, driven_step, pulled_back

_DENSE_SIZE, _LEADING = 512, 6  # above this size, only the leading multipliers are found
_WANDERING = 100


@dataclass(frozen=True)
class Cycle:
    """Only `status` is set unless it is `fixed_point` or `cycle`.

    `states` is `[period, size]`; `states[0]` is about to receive `inputs[0]`. `multipliers` are
    largest first, and cover the steps after which both state and drive repeat. They are None if
    torch can't differentiate `step`.
    """

    status: Status
    period: int | None = None
    states: Tensor | None = None
    closure_error: float | None = None
    transient: int | None = None
    multipliers: NDArray[np.complex128] | None = None


def find_cycle(
    step: StepFunction,
    state: Tensor | ArrayLike,
    inputs: Tensor | ArrayLike | None = None,
    *,
    tolerance: float = 1e-5,
    max_steps: int = 30_000,
    max_period: int | None = None,
) -> Cycle:
    """Follow `step(state, input) -> state`, on `[batch, size]` tensors, from one `state`.

    `inputs` is one period of a drive, `[period, ...]`; without it, `step` gets None.
    `max_period` defaults to 1,024 steps or four periods of the drive, whichever is more.
    """
    start, drive = checked_start(state, inputs)
    max_period = max_period or max(1024, 0 if drive is None else 4 * len(drive))

    with torch.no_grad():
        system = Driven(step, start, drive)
        found = find_closures(system, tolerance, max_steps, max_period)
        if not found.period[0]:
            return Cycle(status(0, found.diverged[0]))
        moving, states = np.ones(1, bool), []
        while system.context.any():
            system.step(moving)
        for _ in range(found.period[0]):
            states.append(system.state)
            system.step(moving)
        transient = int(transients(system, Driven(step, start, drive), found, tolerance)[0])
    orbit = torch.cat(states)
    multipliers = floquet_multipliers(step, orbit, drive)
    # Only rounding can land a chaotic trajectory on an orbit that repels.
    if multipliers is not None and abs(multipliers[0]) > 1.001 and transient > _WANDERING:
        return Cycle("not_converged")
    period = minimal_period(orbit.numpy(force=True), tolerance)
    error = float(found.error[0])
    return Cycle(status(period, False), period, orbit[:period], error, transient, multipliers)


def floquet_multipliers(
    step: StepFunction, orbit: Tensor, inputs: Tensor | None, which: Literal["LM", "LR"] = "LM"
) -> NDArray[np.complex128] | None:
    """Eigenvalues of the Jacobian of one trip round `orbit`, from products with its transpose.

    For a large state, `which` picks those of the largest magnitude or the largest real part.
    """
    size = orbit.shape[1]
    dense = size <= _DENSE_SIZE

    def pull_back(rows: NDArray[np.float64]) -> NDArray[np.float64]:
        for t in reversed(range(len(orbit))):
            advance = partial(
                driven_step, step, None if inputs is None else inputs[[t % len(inputs)]]
            )
            # Scaled, so that a long contraction or expansion stays within the state's type.
            scale = np.abs(rows).max() or 1.0
            pulled = pulled_back(advance, orbit[[t]], orbit.new_tensor(rows / scale)[None])
            rows = pulled[0].double().numpy(force=True) * scale
        return rows

    try:
        probe = pull_back(np.eye(size) if dense else np.ones((1, size)))
    except RuntimeError:
        return None
    if not np.isfinite(probe).all():
        return None
    if dense or not probe.any():
        values = np.linalg.eigvals(probe) if dense else np.zeros(_LEADING)
    else:
        product = LinearOperator(
            (size, size), lambda v: pull_back(v.reshape(1, -1))[0], dtype=float
        )
        start = np.random.default_rng(0).standard_normal(size)
        values = eigs(product, _LEADING, which=which, v0=start, tol=1e-5, return_eigenvectors=False)
    return values[np.argsort(-np.abs(values))].astype(np.complex128)
