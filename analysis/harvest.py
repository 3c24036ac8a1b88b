"""Validated cycles: closed under their own observations, and choosing their own actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.analysis.settling import SAME_ORBIT, settle
from rayexp.custom_models.drives import Drive, Driver
from rayexp.custom_models.loop import Flags, Floats, Integers, Loop

Start = Callable[[Integers], Loop]

_FIRST_WINDOW = 128
_SOLVED, _FAILED = 1, 2  # a step's codes


@dataclass(frozen=True)
class Orbit:
    """A cycle in which every episode is solved.

    `state` and the environment's snapshot, `context`, are those at the start of an episode. `path`
    has that position and the one after each step. `centroid` is the mean state, `closure_error` an
    L2 distance, and `margin` the least lead of a chosen action's logit.
    """

    level: int
    drive: Drive
    context: Integers
    path: Integers
    episode_lengths: Integers
    state: Floats
    centroid: Floats
    closure_error: float
    margin: float

    def same_as(self, other: "Orbit | None") -> bool:
        """Whether both take one path, and their centroids are within `SAME_ORBIT`."""
        return (
            other is not None
            and len(self.path) == len(other.path)
            and _same_places(self.path[1:], other.path[1:])
            and bool(np.mean((self.centroid - other.centroid) ** 2) < SAME_ORBIT**2)
        )


def _same_places(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """In any order: exactly in cells, and otherwise to a hundredth of the path's extent."""
    if first.dtype.kind == "i":
        return sorted(first.tolist()) == sorted(second.tolist())
    return bool(
        np.abs(np.sort(first, 0) - np.sort(second, 0)).max() <= 0.01 * np.ptp(first, 0).max()
    )


def resumed(start: Start, levels: Integers, state: Tensor | Floats, context: Integers) -> Loop:
    loop = start(levels)
    loop.state.copy_(torch.as_tensor(state))
    loop.env.restore(context)
    return loop


def on_orbits(start: Start, orbits: list[Orbit]) -> Loop:
    """A loop with one trial at the start of each orbit."""
    states, contexts = np.stack([o.state for o in orbits]), np.stack([o.context for o in orbits])
    return resumed(start, np.array([orbit.level for orbit in orbits]), states, contexts)


def find_orbits(
    start: Start,
    levels: Integers,
    loop: Loop | None = None,
    *,
    tolerance: float,
    max_steps: int,
    max_period: int,
    patience: int | None = None,
    action_tolerance: float = 0.0,
) -> list[Orbit | None]:
    """Where each trial of `loop` ends up; by default, of a fresh one on `levels`.

    A trial plays until its actions repeat. Its observations then drive it in open loop, where it
    can be accelerated. If an action changes on the way, it goes back to play from that state.
    It is given up after `patience` failures in a row, or if its level lasts only one step.
    Continuous actions count as the same within `action_tolerance`.
    """
    loop = loop or start(levels)
    found: list[Orbit | None] = [None] * len(levels)
    rows, limit = np.arange(len(levels)), patience or np.iinfo(np.int32).max
    failures = limit * start(levels).env.one_step()
    for window in _windows(max_period):
        codes, actions, failures = _play(loop, window, failures, limit)
        # A trial that fails twice in a window, and solves nothing, is given up too.
        ended = ((codes & _FAILED > 0).sum(1) > 1) & ~(codes & _SOLVED).any(1) & (not patience)
        ended |= failures >= limit
        period = _action_periods(codes, actions, action_tolerance, max_period) * ~ended
        if laps := _record(loop, period, action_tolerance):
            tried = list(laps)
            settled = settle(
                Driver(loop.agent.policy, [laps[i][0] for i in tried]),
                loop.state[tried],
                np.arange(len(tried)),
                tolerance=tolerance,
                max_steps=max_steps,
                until_wrong=True,
            )
            loop.state[tried] = settled.state.to(loop.state)
            state, error, centroid, margin, wrong, _ = (v.numpy(force=True) for v in settled)
            ended[tried] |= wrong == 0  # it has closed, or more time would not close it
            for k in np.flatnonzero((error <= tolerance) & (wrong == 0)):
                row = rows[tried[k]]
                vectors = state[k].astype(np.float32), centroid[k].astype(np.float32)
                found[row] = Orbit(
                    int(levels[row]), *laps[tried[k]], *vectors, float(error[k]), float(margin[k])
                )
        going = np.flatnonzero(~ended)
        if not len(rows := rows[going]):
            break
        failures = failures[going]
        loop = resumed(start, levels[rows], loop.state[going], loop.env.snapshot()[going])
    return found


def _windows(max_period: int) -> list[int]:
    """Short windows come several times, since an action may change more than once."""
    windows = [_FIRST_WINDOW, *[2 * _FIRST_WINDOW] * 3, *[4 * _FIRST_WINDOW] * 2]
    while windows[-1] < 4 * max_period:
        windows.append(2 * windows[-1])
    return windows


def _play(
    loop: Loop, steps: int, failures: Integers, limit: int
) -> tuple[NDArray[np.int32], Floats, Integers]:
    """For each trial and step, a code of how it ended an episode, and its action as a row.

    A trial stops when its count of `failures` in a row reaches `limit`.
    """
    (ended, solved), actions = np.empty((2, steps, len(loop.state)), np.int32), []
    for t in range(steps):
        loop.active = failures < limit
        _, action, _, ended[t], solved[t] = loop.step()
        actions.append(action)
        failures = (failures + ended[t]) * (1 - solved[t])
    codes = _SOLVED * solved + _FAILED * (ended > solved)
    rows = np.atleast_3d(np.stack(actions, 1, dtype=np.float32))
    return np.ascontiguousarray(codes.T), rows, failures


@njit(cache=True, nogil=True)
def _action_periods(
    codes: NDArray[np.int32], actions: Floats, tolerance: float, max_period: int
) -> Integers:
    """The least period of each row's second half, if it fits twice and only solves; else 0."""
    length = codes.shape[1]
    periods = np.zeros(len(codes), np.int64)
    for row, code in enumerate(codes):
        tail, taken = code[length // 2 :], actions[row, length // 2 :]
        if (tail & _FAILED).any() or not (tail & _SOLVED).any():
            continue
        for period in range(1, min(length // 4, max_period) + 1):
            t, same = period, True
            while t < len(tail) and same:
                same = tail[t] == tail[t - period]
                for k in range(taken.shape[1]):
                    same &= abs(taken[t, k] - taken[t - period, k]) <= tolerance
                t += 1
            if same:
                periods[row] = period
                break
    return periods


def _record(
    loop: Loop, period: Integers, tolerance: float
) -> dict[int, tuple[Drive, Integers, Integers, Integers]]:
    """Play on to an episode's start, and record one period of each trial that then repeats."""
    env, waiting = loop.env, period > 0
    for _ in range(period.max()):
        loop.active = waiting
        waiting = waiting & ~loop.step().ended
    context, rows = env.snapshot(), np.flatnonzero((period > 0) & ~waiting)
    # Trials lie end to end, so that one long period doesn't pad all the others.
    period = period[rows]
    first, total = np.cumsum(period) - period, int(period.sum())
    seen = np.empty((total, env.observation_size), np.float32)
    actions = (
        np.empty((total, env.action_count), "f") if env.continuous else np.empty(total, np.int64)
    )
    origin = env.position()
    places = np.empty((total, origin.shape[1]), origin.dtype)
    ended: Flags = np.empty(total, bool)
    failed = np.zeros(len(waiting), bool)
    for t in range(period.max(initial=0)):
        moving, at = rows[t < period], first[t < period] + t
        loop.active = np.zeros(len(waiting), bool)
        loop.active[moving] = True
        seen[at] = env.observation[moving]
        step = loop.step()
        actions[at], ended[at] = step.actions[moving], step.solved[moving]
        places[at] = env.last_position()[moving]
        failed |= step.ended > step.solved

    repeats = (env.snapshot() == context)[:, env.exact].all(1) & ~failed
    laps = {}
    for row, begin, length in zip(rows, first, period, strict=True):
        lap = slice(begin, begin + length)
        if repeats[row]:
            path = np.concatenate([origin[row : row + 1], places[lap]])
            lengths = np.diff(np.flatnonzero(ended[lap]), prepend=-1)
            drive = Drive(seen[lap], actions[lap], tolerance, env.forgetful)
            laps[int(row)] = drive, context[row], path, lengths
    return laps
