"""Stability through the closed loop, for continuous actions, whose every change has an effect.

An environment starts each episode alike, so the map from one start to a later one acts only on the
agent's state and on what it first sees. Its derivative is taken by central differences.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayexp.analysis.canonical import Matrix
from rayexp.analysis.harvest import Orbit, Start, resumed
from rayexp.analysis.lyapunov import Pairs
from rayexp.custom_models.loop import Flags, Integers, Loop

_NUDGE = 1e-3  # environments work in single precision, which a smaller one would drown in
_RESOLVED = 1e-6  # the least growth that is reported
_KRYLOV = 8


class _Lap(NamedTuple):
    """The unmoved trials' ends, what became of each direction, and whether all ended together."""

    state: torch.Tensor
    context: Integers
    pushed: Matrix
    steps: Integers
    together: Flags


def episode_exponents(
    start: Start, levels: Integers, loop: Loop, steps: int, random: np.random.Generator
) -> Pairs:
    """From the next episode of each trial of `loop`, for at least `steps` steps.

    An episode whose length a nudge changes is left out. Cleared memory is nudged at each start,
    and measured before it is cleared.
    """
    _finish(loop, np.ones(len(levels), np.int64))
    state, context = loop.state, loop.env.snapshot()
    fresh = np.pad(random.standard_normal(state.shape), ((0, 0), (0, loop.env.observation_size)))
    direction, total = fresh, np.zeros(len(levels))
    counted, parted, played = np.zeros((3, len(levels)), np.int64)
    while (going := played < steps).any():
        lap = _lap(start, levels, state, context, _unit(direction), going.astype(np.int64))
        growth, usable = np.linalg.norm(lap.pushed, axis=1), going & lap.together
        total += usable * np.log(growth.clip(_RESOLVED))
        counted, parted = counted + usable * lap.steps, parted + ~lap.together
        played += lap.steps
        kept = usable & (growth > _RESOLVED) & (not loop.forgetful)
        direction = np.where(kept[:, None], lap.pushed, fresh)
        if not loop.forgetful:
            state, context = lap.state, lap.context
    return Pairs(np.where(counted, total / counted.clip(1), -np.inf), counted, parted)


def closed_loop_multipliers(
    start: Start, orbits: list[Orbit], random: np.random.Generator
) -> NDArray[np.complex128]:
    """Each orbit's leading Floquet multipliers, by Arnoldi's method.

    They are NaN if a nudge changes the length of an episode.
    """
    levels, episodes = np.array([(o.level, len(o.episode_lengths)) for o in orbits]).T
    state = torch.from_numpy(np.stack([orbit.state for orbit in orbits]))
    context, seen = np.stack([o.context for o in orbits]), orbits[0].drive.observations.shape[1]
    basis = [_unit(np.pad(random.standard_normal(state.shape), ((0, 0), (0, seen))))]
    reduced, smooth = np.zeros((len(orbits), _KRYLOV + 1, _KRYLOV)), np.ones(len(orbits), bool)
    for k in range(_KRYLOV):
        lap = _lap(start, levels, state, context, basis[k], episodes)
        pushed, smooth = lap.pushed, smooth & lap.together
        for j, earlier in enumerate(basis):
            reduced[:, j, k] = np.vecdot(earlier, pushed)
            pushed = pushed - reduced[:, j, k, None] * earlier
        reduced[:, k + 1, k] = size = np.linalg.norm(pushed, axis=1)
        basis.append(_unit(pushed) * (size > _RESOLVED)[:, None])
    values = np.linalg.eigvals(reduced[:, :-1]).astype(complex)
    values = np.take_along_axis(values, np.argsort(-np.abs(values), 1), 1)
    return np.where(smooth[:, None], values, np.nan)


def _lap(
    start: Start,
    levels: Integers,
    state: torch.Tensor,
    context: Integers,
    direction: Matrix,
    episodes: Integers,
) -> _Lap:
    count, size = state.shape
    loop = resumed(start, np.tile(levels, 3), state.repeat(3, 1), np.tile(context, (3, 1)))
    nudges = _NUDGE * np.concatenate([0 * direction, direction, -direction])
    loop.state += torch.from_numpy(nudges[:, :size]).to(loop.state)
    loop.env.observation += nudges[:, size:]
    loop.forgetful = False
    steps = _finish(loop, np.tile(episodes, 3)).reshape(3, count)
    ends = np.hstack([loop.state.numpy(force=True), loop.env.observation]).reshape(3, count, -1)
    pushed, together = (ends[1] - ends[2]) / (2 * _NUDGE), (steps == steps[0]).all(0)
    return _Lap(loop.state[:count], loop.env.snapshot()[:count], pushed, steps[0], together)


def _finish(loop: Loop, episodes: Integers) -> Integers:
    """Play until each trial has ended that many `episodes`, and count its steps."""
    steps = np.zeros_like(episodes)
    while (going := episodes > 0).any():
        loop.active = going
        episodes, steps = episodes - loop.step().ended, steps + going
    return steps


def _unit(rows: Matrix) -> Matrix:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)
