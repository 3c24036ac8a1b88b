"""Takes driven states to their orbits in far fewer periods than plain iteration needs.

A trained network closes slowly because some units let only a little of their value leak through
their gates in a period. Each unit's change is therefore multiplied by a positive gain, which runs
its clock faster and leaves the orbits where they are. `docs/analyses.md` has the method.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.custom_models.drives import Driver
from rayexp.custom_models.loop import Flags, Integers

Values = NDArray[Any]  # in the driver's precision

SAME_ORBIT = 0.01  # closed states this near, in root mean square, are on one orbit

_PLAIN_PERIODS = 4  # the fast units choose their basin unaided
_LONGEST_JUMP = 0.1  # before relaxation, as a share of the state's length or of 1 a unit
_PATIENCE = 6  # plain periods that tell a change of action from a jump's brief upset
_SHORTEST_PERIOD = 10  # a period counts as this many steps at least, for its fixed costs
_LAST_PLACES, _ROUGH_NOISE = 4, 1e-3  # of single precision, and of a difference in 16 bits
_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Settled(NamedTuple):
    """Each row's last `state`, its L2 closure `error`, and the measures of a `Trip` from it."""

    state: Tensor
    error: Tensor
    centroid: Tensor
    margin: Tensor
    wrong: Tensor
    steps: Tensor


def settle(
    driver: Driver,
    state: Tensor,
    drive: Integers,
    *,
    tolerance: float,
    max_steps: int,
    until_wrong: bool = False,
) -> Settled:
    """Drive each row until it closes to half of `tolerance`, or for about `max_steps`.

    With `until_wrong`, a row also stops once it keeps choosing other actions than its drive's.
    What 16-bit products close is confirmed in single precision, and what either can't close is
    finished in the next.
    """
    like = driver.policy.head.weight
    now, (count, size) = _array(state.to(like)), state.shape
    result = [np.zeros((count, *shape)) for shape in ([size], [], [size], [], [], [])]
    period, stalled = driver.periods[drive], np.zeros(count, bool)
    rows = np.argsort(-period, kind="stable")  # the order in which the driver works
    now, straying = now[rows], np.zeros(count, np.int64)
    clocks, jumps = np.tile([1.0, 0.2], (count, 1)), np.zeros_like(now)

    for periods in itertools.count(1):
        trip = driver.trip(torch.from_numpy(now), drive[rows])
        new, kept, centroid, margin, wrong = map(_array, trip)
        error = _distances(new, now)
        straying = (straying + 1) * (until_wrong & (wrong > 0))
        done = ~(error > tolerance / 2) | (straying > _PATIENCE)
        if periods > _PLAIN_PERIODS + 1:
            done |= periods * period[rows].clip(_SHORTEST_PERIOD) >= max_steps
        if now.dtype == np.float32:
            # Where rounding exceeds the tolerance, even an error of 0 proves nothing.
            noise = _noise(driver, now)
            rounding = (error < noise) & (~done | (noise > tolerance))
            stalled[rows] = rounding | (driver.rough & (error <= tolerance))
            done |= rounding
        if periods >= _PLAIN_PERIODS:
            # Gains would amplify rounding, so a change too small to matter gets none.
            small, eps = np.array([tolerance / 8 / size**0.5, np.finfo(now.dtype).eps], now.dtype)
            _hasten(
                now, new, kept, straying == 0, clocks, jumps, driver.policy.core.linear, small, eps
            )
        if done.any():
            measured = now, error, centroid, margin, wrong, periods * period[rows]
            for whole, part in zip(result, measured, strict=True):
                whole[rows[done]] = part[done]
            if done.all():
                break
            rows, new, straying, clocks, jumps = (
                v[~done] for v in (rows, new, straying, clocks, jumps)
            )
        now = new

    found = Settled(*(torch.from_numpy(whole).to(like.device) for whole in result))
    if stalled.any():
        finer = settle(
            driver.exact if driver.rough else driver.precise,
            found.state[stalled].float(),
            drive[stalled],
            tolerance=tolerance,
            max_steps=max_steps,
            until_wrong=until_wrong,
        )
        finer.steps.add_(found.steps[stalled])
        for kind, better in zip(found, finer, strict=True):
            kind[stalled] = better
    return found


def _array(tensor: Tensor) -> Values:
    return tensor.numpy(force=True)


def _noise(driver: Driver, state: Values) -> NDArray[np.float64]:
    """For each row, a closure error below which the driver's arithmetic may dominate."""
    noise = _LAST_PLACES * np.finfo(state.dtype).eps * _distances(state, np.zeros_like(state[:1]))
    if driver.anchor is None:
        return noise
    return noise + _ROUGH_NOISE * _distances(state, _array(driver.anchor)[None])


@_compiled
def _distances(rows: Values, others: Values) -> NDArray[np.float64]:
    """`others` has one row, or one for each."""
    lengths = np.empty(len(rows))
    for i, row in enumerate(rows):
        other, squares = others[i % len(others)], rows.dtype.type(0)
        for j in range(len(row)):
            squares += (row[j] - other[j]) ** 2
        lengths[i] = np.sqrt(squares)
    return lengths


@_compiled
def _hasten(
    old: Values,
    new: Values,
    kept: Values,
    jumping: Flags,
    clocks: NDArray[np.float64],
    jumps: Values,
    linear: bool,
    small: Any,
    eps: Any,
) -> None:
    """Carry each `jumping` row of `new` on, by an implicit Euler step whose size this then adapts.

    A row's clock has the periods that a jump spans, and the share of it that is taken. `jumps` has
    its last. A linear core needs neither, and goes the whole way.
    """
    real, size = new.dtype.type, new.shape[1]
    change, time = np.empty_like(new[0]), np.empty_like(new[0])
    for i in range(len(new)):
        span, relaxation = clocks[i]
        rate = real(0 if linear else 1 / span)
        squares = before = along = length = real(0)
        for j in range(size):
            moved = new[i, j] - old[i, j]
            change[j] = moved - min(max(moved, -small), small)
            time[j] = real(1) / (max(real(1) - kept[i, j], eps) + rate)
            jump = change[j] * time[j]
            squares, before = squares + jump**2, before + jumps[i, j] ** 2
            along, length = along + jump * jumps[i, j], length + new[i, j] ** 2
            jumps[i, j] = jump
        reach, last = np.sqrt(squares), np.sqrt(before)
        # Units that were made equally fast can chase each other. Slowing them damps that.
        circling = along < 0.95 * reach * last and reach > 0.97 * last and span > 8
        relaxation = min(relaxation * (0.8 if circling else 1.03), 1.0)
        allowed = _LONGEST_JUMP * np.sqrt(max(length, size)) / reach
        clocks[i] = min(max(span * min(max(allowed, 0.7), 1.5), 1.0), 1e15), relaxation
        share = real(1 if linear else relaxation)
        for j in range(size if jumping[i] else 0):
            new[i, j] += max(time[j] * share - real(1), real(0)) * change[j]
