"""Lyapunov indicators from pairs of rollouts (the limit-cycle paper's Equation 3), and spectra."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rayexp.analysis.systems import (
    JACOBIAN_VALUES,
    Driven,
    StepFunction,
    System,
    checked_start,
    driven_step,
    in_double,
    jacobians,
    pulled_back,
)
from rayexp.custom_models.loop import Integers


class Pairs(NamedTuple):
    """For each pair: its mean log growth over `steps` steps, and how often its contexts parted."""

    exponent: NDArray[np.float64]
    steps: Integers
    parted: Integers


def paired_exponents(system: System, steps: int, random: np.random.Generator) -> Pairs:
    """Follow a `system` whose second half of rows are copies of its first, and shadow those.

    The paper lets a pair run freely, and it soon merges to the last bit. Here the shadow is put
    back at a fixed distance after each step, and the sum is divided by its number of terms. A step
    that clears or overflows the state, or in which the shadow acts differently, is left out.
    """
    count, eps = len(system.state) // 2, torch.finfo(system.state.dtype).eps
    fresh = torch.from_numpy(random.standard_normal(system.state[:count].shape)).to(system.state)
    direction, everyone = fresh, np.ones(2 * count, bool)
    total, (counted, parted) = np.zeros(count), np.zeros((2, count), np.int64)
    for _ in range(steps):
        nominal, context = system.state[:count], system.context[:count]
        scale = nominal.abs().amax(1, keepdim=True).clamp_min(1)
        shadow = nominal + eps**0.5 * scale * direction / direction.abs().amax(1, keepdim=True)
        before = ((shadow - nominal) / scale).norm(dim=1)
        system.restore(torch.cat([nominal, shadow]), np.concatenate([context, context]))
        system.step(everyone)

        nominal, shadow = system.state.split(count)
        direction = (shadow - nominal) / scale
        after = direction.norm(dim=1)
        together = (system.context[:count] == system.context[count:]).all(1)
        cleared = (system.state == system.cleared).all(1).view(2, count).all(0)
        usable = together & (after.isfinite() & ~cleared).numpy(force=True)
        total += np.where(usable, (after.clamp_min(eps) / before).log().numpy(force=True), 0)
        counted += usable
        parted += ~together
        lost = torch.from_numpy(~usable).to(after.device) | (after == 0)
        direction = torch.where(lost[:, None], fresh, direction)
    return Pairs(np.where(counted, total / counted.clip(1), -np.inf), counted, parted)


@torch.no_grad()
def lyapunov_exponent(
    step: StepFunction,
    state: Tensor | ArrayLike,
    inputs: Tensor | ArrayLike | None = None,
    steps: int = 1000,
) -> float:
    """The largest Lyapunov exponent of `step(state, input)`, per step, over `steps` from `state`.

    The arguments are those of `find_cycle`. The state is taken to double precision if `step`
    accepts that, since in single precision a chaotic orbit soon rounds onto a periodic one.
    """
    start, drive = _start(step, state, inputs, steps)
    pair = Driven(step, start.repeat(2, 1), drive)
    return float(paired_exponents(pair, steps, np.random.default_rng(0)).exponent[0])


@torch.no_grad()
def lyapunov_spectrum(
    step: StepFunction,
    state: Tensor | ArrayLike,
    inputs: Tensor | ArrayLike | None = None,
    steps: int = 1000,
    count: int | None = None,
) -> NDArray[np.float64]:
    """All the Lyapunov exponents of `step(state, input)` or the largest `count`, per step, falling.

    The arguments are those of `find_cycle`, and torch must be able to differentiate `step`. A tenth
    as many steps again are spent on reaching the attractor, and on aligning the tangent vectors.
    """
    start, drive = _start(step, state, inputs, steps)
    if not 1 <= (count := start.shape[1] if count is None else count) <= start.shape[1]:
        raise ValueError(f"count must be from 1 to the state's size, not {count}.")
    spare, states = steps // 10, [start]
    phases = torch.arange(steps + 2 * spare)[:, None]
    seen = None if drive is None else drive[phases % len(drive)]
    for t in range(len(phases) - 1):
        states.append(step(states[-1].clone(), None if seen is None else seen[t]))
    if not states[-1].isfinite().all():
        raise ValueError("The trajectory diverges from this state.")
    later = None if seen is None else seen[spare:]
    return exponents_along(step, torch.stack(states[spare:]), later, count, spare)[0]


def exponents_along(
    step: StepFunction, states: Tensor, inputs: Tensor | None, count: int, spare: int
) -> NDArray[np.float64]:
    """`[trajectories, count]`, from `[steps, trajectories, ...]` states and inputs.

    An orthonormal frame is pulled back through the steps, last first, which gives the exponents
    that pushing one forward does. Its first `spare` steps only align it.
    """
    _, batch, size = states.shape
    first = np.linalg.qr(np.random.default_rng(0).standard_normal((size, count))).Q
    frame, total = (
        torch.from_numpy(first).to(states).expand(batch, -1, -1),
        np.zeros((batch, count)),
    )
    for done, pull in enumerate(_steps_back(step, states, inputs, dense=2 * count >= size)):
        frame, triangle = torch.linalg.qr(pull(frame.mT).mT)
        growth = triangle.diagonal(0, 1, 2).abs().clamp_min(torch.finfo(states.dtype).eps)
        total += (done >= spare) * growth.log().numpy(force=True)
    return -np.sort(-total) / (len(states) - spare)


def _steps_back(
    step: StepFunction, states: Tensor, inputs: Tensor | None, dense: bool
) -> Iterator[Callable[[Tensor], Tensor]]:
    """For each step, last first, what multiplies rows by its Jacobian.

    `dense` takes whole Jacobians, of many steps in one call.
    """
    steps, batch, size = states.shape
    length = max(JACOBIAN_VALUES // (16 * batch * size**2), 1) if dense else 1
    for first in reversed(range(0, steps, length)):
        part = slice(first, first + length)
        at = states[part].flatten(0, 1)
        advance = partial(driven_step, step, None if inputs is None else inputs[part].flatten(0, 1))
        if not dense:
            yield partial(pulled_back, advance, at)
            continue
        for slope in reversed(jacobians(advance, at).split(batch)):
            yield partial(torch.matmul, other=slope)


def _start(
    step: StepFunction, state: Tensor | ArrayLike, inputs: Tensor | ArrayLike | None, steps: int
) -> tuple[Tensor, Tensor | None]:
    start, drive = checked_start(state, inputs)
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")

    def first_step(state: Tensor) -> Tensor:
        return step(state.clone(), None if drive is None else drive[:1])

    if not first_step(start := in_double(first_step, start)).isfinite().all():
        raise ValueError("step gives NaN or infinity from this state.")
    return start, drive
