"""How long an agent takes to get back to its cycle, in its behaviour and in its hidden state."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayexp.analysis.harvest import Orbit, Start, on_orbits
from rayexp.custom_models.drives import Driver
from rayexp.custom_models.loop import Flags, Floats, Integers, Loop

Kick = Literal["hidden", "environment"]

NEVER = -1
RECOVERED = 0.1  # of the largest distance from the cycle
TRACE_STEPS = 150
_STREAK = 2
_SAMPLES = 100


class Pace:
    """Steps a loop, and notes when each trial's episodes became as quick as its orbit's.

    An episode is on time if it is solved in no more steps than the orbit's longest.
    """

    def __init__(self, loop: Loop, orbits: list[Orbit]) -> None:
        self._loop = loop
        self._limit = np.array([orbit.episode_lengths.max() for orbit in orbits])
        self._clock, self._streak, self._since = np.zeros((3, len(orbits)), np.int64)
        self._now, self.first_goal = 0, np.full(len(orbits), NEVER)

    def lead_in(self, steps: Integers) -> None:
        """Take each trial that many steps along before timing starts."""
        for t in range(steps.max()):
            self._loop.active = moving = t < steps
            self._clock = np.where(self._loop.step().ended, 0, self._clock + moving)
        self._loop.active = np.ones(len(steps), bool)

    def step(self) -> None:
        step = self._loop.step()
        self._now += 1
        self._clock += 1
        late: Flags = (self._clock > self._limit) | (step.ended > step.solved)
        self._streak = np.where(late, 0, self._streak + step.solved)
        self._since[late] = self._now
        self._clock[step.ended] = 0
        self.first_goal[step.solved & (self.first_goal == NEVER)] = self._now

    @property
    def convergence(self) -> Integers:
        """The step after which all episodes were on time; `NEVER` unless there were two such."""
        return np.where(self._streak >= _STREAK, self._since, NEVER)


class Recovery(NamedTuple):
    """For each kick: its L2 `distance` from the cycle at `times`, and the steps to recover.

    `trace` has the first states after each kick to the first orbit. `loop` is left at the end.
    """

    times: Integers
    distance: Floats
    path_time: Integers
    state_time: Integers
    trace: Floats
    loop: Loop


def kick(
    start: Start,
    orbits: list[Orbit],
    kind: Kick,
    random: np.random.Generator,
    *,
    kicks: int,
    size: float,
    steps: int,
) -> Recovery:
    """Kick each orbit `kicks` times, at random phases, and play on for `steps`.

    A hidden kick adds `size` times Gaussian noise to the state (Equation 11). The other moves the
    agent to a random place, and leaves its memory alone.
    """
    trials = [orbit for orbit in orbits for _ in range(kicks)]
    loop = on_orbits(start, trials)
    driver = Driver(loop.agent.policy, [orbit.drive for orbit in orbits])
    cycles = [driver.unroll(torch.from_numpy(o.state), i) for i, o in enumerate(orbits)]
    pace = Pace(loop, trials)
    pace.lead_in(random.integers([len(orbit.drive) for orbit in trials]))
    if kind == "hidden":
        loop.state += size * torch.from_numpy(random.standard_normal(loop.state.shape)).to(
            loop.state
        )
    else:
        loop.env.displace(loop.active, random)

    times = np.unique([0, *np.geomspace(1, steps, _SAMPLES).round().astype(int)])
    sampled, distance, trace = set(times.tolist()), [], []
    for t in range(steps + 1):
        if t:
            pace.step()
        if t < TRACE_STEPS:
            trace.append(loop.state[:kicks].clone())
        if t in sampled:
            pairs = zip(loop.state.split(kicks), cycles, strict=True)
            exactly = "donot_use_mm_for_euclid_dist"
            distance.append(torch.cat([torch.cdist(*p, 2, exactly).amin(1) for p in pairs]))
    curves = torch.stack(distance, 1).numpy(force=True)
    traces = torch.stack(trace, 1).numpy(force=True)
    return Recovery(times, curves, pace.convergence, _state_times(times, curves), traces, loop)


def _state_times(times: Integers, distance: NDArray[np.float32]) -> Integers:
    """The first of `times` from which each distance stays within `RECOVERED` of its largest."""
    far = distance > RECOVERED * distance.max(1, keepdims=True)
    last_far = np.where(far, np.arange(len(times)), -1).max(1)
    return np.append(times, NEVER)[last_far + 1]


def median_time(times: Integers) -> float | None:
    """Counting those that never got there; None if the median is one of them."""
    median = np.median(np.where(times == NEVER, np.inf, times)) if times.size else np.inf
    return float(median) if median < np.inf else None
