"""Finds where trajectories really go, by following them. `docs/cycles.md` gives the method."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.analysis.systems import System
from rayexp.custom_models.loop import Flags, Integers

Status = Literal["fixed_point", "cycle", "not_converged", "diverged"]
Gaps = NDArray[np.float64]

_FIRST_WINDOW = 64
_SHRINKING = 0.99  # a gap is closing if a window takes it below this share of what it was
_GROWING = 1.5  # and opening if above this multiple
_ROUNDING = 16  # a gap of this many units in the last place is as closed as it can be
_DIVERGED = 1e12


@dataclass(frozen=True)
class Closures:
    """For each trajectory. Where `period` is 0, it didn't close, and the other fields mean nothing.

    State and context together return after `period` steps. The system is left on its cycle, `steps`
    from its start. `earlier_*` is a point from which `transients` can search.
    """

    period: Integers
    error: Gaps
    diverged: Flags
    steps: Integers
    earlier_steps: Integers
    earlier_state: Tensor
    earlier_context: Integers


def find_closures(system: System, tolerance: float, max_steps: int, max_period: int) -> Closures:
    """Step in windows, comparing each state with the one at the window's start.

    A trajectory has closed when two windows running first return to within `tolerance` at the same
    lag, that gap is shrinking or down to rounding, and no shorter lag is on its way to closing.
    The last two conditions tell a cycle from a slow drift, and from a spiral into a shorter one.
    """
    count = len(system.state)
    period, steps, earlier_steps, earlier_length, last_lag = np.zeros((5, count), np.int64)
    error, last_gap, last_miss = np.full((3, count), np.inf)
    active, diverged = np.ones(count, bool), np.zeros(count, bool)
    first_state, first_context = system.state.clone(), system.context.copy()
    earlier_state, earlier_context = first_state.clone(), first_context.copy()
    now, length = 0, min(_FIRST_WINDOW, max_period)
    while active.any() and now < max_steps:
        length = min(length, max_steps - now)
        anchor, context = system.state.clone(), system.context.copy()
        lag, gap, miss, nearest = _watch(system, anchor, context, active, length, tolerance)
        open_rows: Any = active & (lag == 0)
        earlier_state[open_rows], earlier_context[open_rows] = anchor[open_rows], context[open_rows]
        earlier_steps[open_rows], earlier_length[open_rows] = now, length
        now += length
        steps[active] = now

        size = _numpy(system.state.abs().amax(1))
        diverged |= active & ~(size < _DIVERGED)
        rounding = _ROUNDING * torch.finfo(anchor.dtype).eps * size
        exact = (nearest <= rounding) & (gap <= _GROWING * last_gap)
        settling = exact | (gap < _SHRINKING * last_gap)
        shorter = miss < _SHRINKING * last_miss
        closed = active & ~diverged & (lag > 0) & (lag == last_lag) & settling & ~shorter
        period[closed], error[closed] = lag[closed], gap[closed]
        active = active & ~closed & ~diverged
        last_lag, last_gap, last_miss = lag, gap, miss
        length = min(2 * length, max_period)
    # A window shorter than the period says nothing about whether the trajectory had closed.
    blind: Any = earlier_length < period
    earlier_state[blind], earlier_context[blind] = first_state[blind], first_context[blind]
    earlier_steps[blind] = 0
    return Closures(period, error, diverged, steps, earlier_steps, earlier_state, earlier_context)


def transients(leader: System, follower: System, closures: Closures, tolerance: float) -> Integers:
    """The step from which each closed trajectory returns to within `tolerance` after one period.

    Two copies of the system replay the last window that was open, one period apart.
    """
    for system in leader, follower:
        system.restore(closures.earlier_state, closures.earlier_context)
    for step in range(closures.period.max()):
        leader.step(step < closures.period)
    transient, active = closures.earlier_steps.copy(), closures.period > 0
    while True:
        gap = gaps(*_point(leader), *_point(follower), active)
        active = active & (gap > tolerance) & (transient < closures.steps)
        if not active.any():
            return transient
        leader.step(active)
        follower.step(active)
        transient += active


def minimal_period(orbit: NDArray[Any], tolerance: float) -> int:
    """The shortest shift that maps `[period, size]` values onto themselves."""
    shifts = (shift for shift in range(1, len(orbit) + 1) if len(orbit) % shift == 0)
    return next(s for s in shifts if np.abs(orbit - np.roll(orbit, s, 0)).max() <= tolerance)


def status(period: int, diverged: bool) -> Status:
    if period:
        return "fixed_point" if period == 1 else "cycle"
    return "diverged" if diverged else "not_converged"


@njit(cache=True)
def gaps(
    state: NDArray[Any],
    context: Integers,
    other: NDArray[Any],
    other_context: Integers,
    rows: Flags,
) -> Gaps:
    """The largest difference in each of `rows`; infinite if contexts differ, or for NaN."""
    result = np.full(len(state), np.inf)
    for row in range(len(state)):
        same = rows[row]
        for column in range(context.shape[1]):
            same &= context[row, column] == other_context[row, column]
        if same:
            largest = 0.0
            for column in range(state.shape[1]):
                difference = abs(state[row, column] - other[row, column])
                largest = max(largest, difference if difference == difference else np.inf)
            result[row] = largest
    return result


def _watch(
    system: System, anchor: Tensor, context: Integers, active: Flags, length: int, tolerance: float
) -> tuple[Integers, Gaps, Gaps, Gaps]:
    """The first lag that returns (0 if none), its gap, and the least gap before it and overall."""
    lag, (gap, miss, nearest) = np.zeros(len(active), np.int64), np.full((3, len(active)), np.inf)
    waiting, start = active.copy(), (_numpy(anchor), _exact(system, context))
    for step in range(1, length + 1):
        system.step(active)
        distance = gaps(*_point(system), *start, active)
        if (returned := waiting & (distance <= tolerance)).any():
            lag[returned], gap[returned], miss[returned] = (
                step,
                distance[returned],
                nearest[returned],
            )
            waiting[returned] = False
        np.minimum(nearest, distance, out=nearest)
    return lag, gap, miss, nearest


def _point(system: System) -> tuple[NDArray[Any], Integers]:
    return _numpy(system.state), _exact(system, system.context)


def _exact(system: System, context: Integers) -> Integers:
    return np.ascontiguousarray(context[:, system.exact])


def _numpy(state: Tensor) -> NDArray[Any]:
    return state.numpy(force=True)
