"""The periodically-kicked drive with the action-consistency filter (Algorithm 2).

Unlike the paper's listing, this keeps the phase of the real rollout, reads each action after the
observation that causes it, and drives each state until it closes, not for a fixed warm-up.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayexp.analysis.settling import SAME_ORBIT, Settled, settle
from rayexp.custom_models.drives import Driver
from rayexp.custom_models.loop import Integers

MAX_ORBITS = 256
_POLISH = 1e-5  # the share of the tolerance to which each distinct orbit is closed


class Probed(NamedTuple):
    """For each state: its closure `error`, the `steps` simulated, and its row of `orbits`.

    `wrong` counts the steps of a period with another action than the drive's. `orbit` is -1 for
    a state that didn't close, or whose orbit is past the first `MAX_ORBITS`.
    """

    error: NDArray[np.float64]
    steps: Integers
    wrong: Integers
    orbit: Integers
    orbits: Settled


def probe(driver: Driver, states: Tensor, *, tolerance: float, max_steps: int) -> Probed:
    """Settle `states` under the driver's one drive, and tell their orbits apart.

    A unit that leaks a millionth of its value in a period closes to 1e-5 almost anywhere. So one
    state of each group is closed much further, in double precision, before orbits are counted.
    """
    drive = np.zeros(len(states), np.int64)
    ends = settle(driver, states, drive, tolerance=tolerance, max_steps=max_steps)
    error, wrong = ends.error.numpy(force=True), ends.wrong.long().numpy(force=True)
    closed = np.flatnonzero(error <= tolerance)
    leaders, group = group_states(ends.state[closed], len(states))
    orbit, polished = np.full(len(states), -1), Settled(*(part[closed[leaders]] for part in ends))
    if len(leaders):
        finer = max(_POLISH * tolerance, 1e-12)
        further = settle(
            driver.precise,
            polished.state,
            drive[leaders],
            tolerance=finer,
            max_steps=max_steps,
        )
        better = further.error <= polished.error
        for part, finer_part in zip(polished, further, strict=True):
            part[better] = finer_part[better]
        distinct, merged = group_states(polished.state, MAX_ORBITS)
        orbit[closed], wrong[closed] = merged[group], polished.wrong.numpy(force=True)[group]
        polished = Settled(*(part[distinct] for part in polished))
    return Probed(error, ends.steps.long().numpy(force=True), wrong, orbit, polished)


def group_states(states: Tensor, limit: int) -> tuple[Integers, Integers]:
    """The first state of each group of near ones, and each state's group: -1 past `limit`."""
    group, leaders = np.full(len(states), -1), list[int]()
    left = np.arange(len(states))
    while len(left) and len(leaders) < limit:
        distance = torch.linalg.vector_norm(states - states[0], dim=1).numpy(force=True)
        near = distance <= SAME_ORBIT * states.shape[1] ** 0.5
        group[left[near]] = len(leaders)
        leaders.append(left[0])
        left, states = left[~near], states[~near]
    return np.array(leaders, np.int64), group


def audit(
    driver: Driver, states: Tensor, found: Probed, steps: int, *, tolerance: float, max_steps: int
) -> list[bool]:
    """Whether `states`, the first rows of `found`, end alike after `steps` plain steps."""
    driver, drive = driver.exact, np.zeros(len(states), np.int64)
    if not driver.policy.core.linear:
        states = driver.trip(states, drive, -(-steps // driver.periods[0])).state
    plain = probe(driver, states, tolerance=tolerance, max_steps=max_steps)
    _, group = group_states(torch.cat([found.orbits.state, plain.orbits.state]), 2 * MAX_ORBITS)
    first, second = (np.append(part, -1) for part in np.split(group, [len(found.orbits.state)]))
    return (first[found.orbit[: len(states)]] == second[plain.orbit]).tolist()
