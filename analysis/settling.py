"""Takes driven states to their orbits in far fewer periods than plain iteration needs.

A trained network closes slowly because some units let only a little of their value leak through
their gates in a period. Each unit's change is therefore multiplied by a positive gain, which runs
its clock faster and leaves the orbits where they are. `docs/analyses.md` has the method.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from rayexp.custom_models.drives import Driver, Trip
from rayexp.custom_models.loop import Integers

SAME_ORBIT = 0.01  # closed states this near, in root mean square, are on one orbit

_PLAIN_PERIODS = 4  # the fast units choose their basin unaided
_LONGEST_JUMP = 0.1  # before relaxation, as a share of the state's length or of 1 a unit
_PATIENCE = 6  # plain periods that tell a change of action from a jump's brief upset
_SHORTEST_PERIOD = 10  # a period counts as this many steps at least, for its fixed costs


class Settled(NamedTuple):
    """Each row's last `state`, its L2 closure `error`, and the measures of a `Trip` from it."""

    state: Tensor
    error: Tensor
    centroid: Tensor
    margin: Tensor
    wrong: Tensor
    steps: Tensor


@dataclass
class _Clocks:
    """For each row: the periods that a jump spans, the share of it taken, and the last jump."""

    span: Tensor
    relaxation: Tensor
    last: Tensor

    def __getitem__(self, rows: Tensor) -> "_Clocks":
        return _Clocks(self.span[rows], self.relaxation[rows], self.last[rows])

    def gain(self, state: Tensor, change: Tensor, leak: Tensor) -> Tensor:
        """The gains of an implicit Euler step of `span` periods, whose size this then adapts."""
        time = leak.add_(1 / self.span).reciprocal_()
        jump = change * time
        size, before = _norm(jump), _norm(self.last)
        turning = torch.linalg.vecdot(jump, self.last)[:, None] < 0.95 * size * before
        # Units that were made equally fast can chase each other. Slowing them damps that.
        circling = turning & (size > 0.97 * before) & (self.span > 8)
        self.relaxation = (self.relaxation * torch.where(circling, 0.8, 1.03)).clamp_max(1)
        allowed = _LONGEST_JUMP * _norm(state).clamp_min(state.shape[1] ** 0.5) / size
        self.span = (self.span * allowed.clamp(0.7, 1.5)).clamp(1, 1e15)
        self.last = jump
        return time.mul_(self.relaxation)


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
    state = state.to(driver.policy.head.weight)
    count, size = state.shape
    result = Settled(*(_blank(state, *shape) for shape in ([size], [], [size], [], [], [])))
    rows = torch.arange(count, device=state.device)
    straying, stalled = torch.zeros_like(rows), torch.zeros_like(rows, dtype=torch.bool)
    period = torch.from_numpy(driver.periods[drive]).to(state.device)
    ones, eps = state.new_ones(count, 1), torch.finfo(state.dtype).eps
    clocks = _Clocks(ones, 0.2 * ones, torch.zeros_like(state))
    # Gains would amplify rounding, so a change too small to matter gets none.
    negligible = tolerance / 8 / size**0.5

    for periods in itertools.count(1):
        trip = driver.trip(state, drive[rows.numpy(force=True)])
        change = trip.state - state
        error = _norm(change)[:, 0]
        straying[rows] = (straying[rows] + 1) * (until_wrong & (trip.wrong > 0))
        done = ~(error > tolerance / 2) | (straying[rows] > _PATIENCE)
        spent = periods * period[rows].clamp_min(_SHORTEST_PERIOD) >= max_steps
        done |= spent & (periods > _PLAIN_PERIODS + 1)
        if state.dtype == torch.float32:
            # Where rounding exceeds the tolerance, even an error of 0 proves nothing.
            noise = driver.rounding(state)
            rounding = (error < noise) & (~done | (noise > tolerance))
            stalled[rows] = rounding | (driver.rough & (error <= tolerance))
            done |= rounding
        if done.any():
            measured = state, error, *trip[2:], periods * period[rows]
            for whole, part in zip(result, measured, strict=True):
                whole[rows[done]] = part[done].double()
            if done.all():
                break
            going = ~done
            rows, change, clocks = rows[going], change[going], clocks[going]
            trip = Trip(*(part[going] for part in trip))
        state = trip.state
        if periods >= _PLAIN_PERIODS:
            change, leak = softshrink(change, negligible), (1 - trip.kept).clamp_min_(eps)
            gain = 1 / leak if driver.policy.core.linear else clocks.gain(state, change, leak)
            state.addcmul_(gain.sub_(1).clamp_min_(0), change.mul_(straying[rows, None] == 0))

    if stalled.any():
        finer = settle(
            driver.exact if driver.rough else driver.precise,
            result.state[stalled].float(),
            drive[stalled.numpy(force=True)],
            tolerance=tolerance,
            max_steps=max_steps,
            until_wrong=until_wrong,
        )
        finer.steps.add_(result.steps[stalled])
        for whole, part in zip(result, finer, strict=True):
            whole[stalled] = part
    return result


def _blank(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(len(like), *shape, dtype=torch.float64)


def _norm(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)
