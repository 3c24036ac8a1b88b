"""The cycles of an agent that acts greedily in its environment."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rayexp.analysis.cycles import Status, find_closures, minimal_period, status, transients
from rayexp.analysis.systems import ClosedLoop
from rayexp.custom_models.loop import Actions, Flags, Loop, Step


@dataclass(frozen=True)
class LevelCycle:
    """One level's outcome. The fields after `solves` are None unless the trajectory closed.

    `period` is minimal for the hidden state and the position together. `episodes` end within it,
    and the cycle `solves` the task if they all end at the goal. The state repeats from step
    `transient` on, and the actions from `action_transient`.
    """

    status: Status
    solves: bool = False
    period: int | None = None
    episodes: int | None = None
    closure_error: float | None = None
    transient: int | None = None
    action_transient: int | None = None


class _Recorded(ClosedLoop):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.actions: list[Actions] = []

    def step(self, active: Flags) -> Step:
        step = super().step(active)
        self.actions.append(step.actions.astype(np.float32))
        return step


def closed_loop_cycles(
    start: Callable[[], Loop],
    *,
    tolerance: float,
    max_steps: int,
    max_period: int,
    action_tolerance: float = 0.0,
) -> list[LevelCycle]:
    """One result for each trial of the loop that `start` begins afresh."""
    system = _Recorded(start())
    found = find_closures(system, tolerance, max_steps, max_period)
    actions = np.stack(system.actions, 1)

    orbits = [np.empty((period, system.state.shape[1] + 2), np.float32) for period in found.period]
    ended, solved = np.zeros((2, len(orbits)), np.int64)
    for t in range(found.period.max()):
        points = np.hstack(
            [system.state.numpy(force=True), system.loop.env.position()], dtype=np.float32
        )
        for row in np.flatnonzero(t < found.period):
            orbits[row][t] = points[row]
        step = system.step(t < found.period)
        ended, solved = ended + step.ended, solved + step.solved
    transient = transients(ClosedLoop(start()), ClosedLoop(start()), found, tolerance)

    def describe(row: int) -> LevelCycle:
        if not (whole := int(found.period[row])):
            return LevelCycle(status(0, found.diverged[row]))
        # An episode's clock is in the context, so an agent that stands still closes at the timeout.
        period = whole if solved[row] else minimal_period(orbits[row], tolerance)
        played = actions[row, : found.steps[row]]
        changes = np.nonzero(np.abs(played[:-period] - played[period:]) > action_tolerance)[0]
        return LevelCycle(
            status="cycle" if solved[row] else status(period, False),
            solves=bool(0 < solved[row] == ended[row]),
            period=period,
            episodes=int(ended[row] * period // whole),
            closure_error=float(found.error[row]),
            transient=int(transient[row]),
            action_transient=int(changes.max(initial=-1)) + 1,
        )

    return [describe(row) for row in range(len(orbits))]
