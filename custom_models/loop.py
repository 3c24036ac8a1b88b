"""The policy-environment loop that training, evaluation and every analysis share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.custom_models.agent import Agent
from rayexp.custom_models.policy import Policy

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]
Actions = NDArray[Any]  # an integer for each trial or, if continuous, a row of floats from -1 to 1


class Outcome(NamedTuple):
    """What one step did in each trial. A trial that was not stepped reads zero."""

    reward: Floats
    ended: Flags
    solved: Flags


class Trials(Protocol):
    """An environment that plays one level in each of many trials.

    When an episode ends, the trial restarts its level within the same step.
    """

    observation_size: int
    action_count: int
    observation: NDArray[Any]  # [trials, observation_size] floats or bytes, changed by each step
    continuous: bool = False
    forgetful: bool = False  # whether an agent's memory is to be cleared after every episode
    exact: slice = slice(None)  # the columns of a snapshot that repeat exactly in a cycle

    def start(self, levels: Integers) -> None:
        """Begin one trial for each level."""

    def step(self, actions: Actions, active: Flags) -> Outcome:
        """Act in the `active` trials."""

    def snapshot(self) -> Integers:
        """One row per trial: with its level, everything that decides the trial's future."""

    def restore(self, snapshot: Integers) -> None:
        """Return to a snapshot of the same levels."""

    def position(self) -> Integers:
        """Each agent's row and column."""

    def last_position(self) -> Integers:
        """Where the last step led, before any return to the start."""

    def displace(self, active: Flags, random: np.random.Generator) -> None:
        """Move the `active` agents to other places in their levels, drawn at random."""

    def one_step(self) -> Flags:
        """Which trials, all at their starts, end after one step whatever the action."""


class Step(NamedTuple):
    readings: Floats
    actions: Actions
    reward: Floats
    ended: Flags
    solved: Flags


@njit(cache=True)
def greedy(logits: Floats) -> Integers:
    """The first largest logit of each row, several times faster than NumPy on rows this short."""
    actions = np.empty(len(logits), np.int64)
    for row in range(len(logits)):
        best, largest = 0, logits[row, 0]
        for action in range(1, logits.shape[1]):
            best = action if logits[row, action] > largest else best
            largest = max(largest, logits[row, action])
        actions[row] = best
    return actions


@njit(cache=True, nogil=True)
def sample(logits: Floats, draws: NDArray[np.float64]) -> Integers:
    """An action from each row's softmax, given a uniform draw in [0, 1) for it."""
    actions, cumulative = np.zeros(len(logits), np.int64), np.empty(logits.shape[1])
    for row in range(len(logits)):
        largest, total = logits[row, 0], 0.0
        for action in range(1, len(cumulative)):
            largest = max(largest, logits[row, action])
        for action in range(len(cumulative)):
            total += np.exp(logits[row, action] - largest)
            cumulative[action] = total
        for action in range(len(cumulative) - 1):
            actions[row] += cumulative[action] <= draws[row] * total
    return actions


def best(readings: Floats, continuous: bool) -> Actions:
    return readings.clip(-1, 1) if continuous else greedy(readings)


def drawn(policy: Policy, readings: Floats, draws: NDArray[np.float64]) -> Actions:
    """Actions as PPO takes them, given `policy.draws` uniform numbers for each trial."""
    if policy.log_std is None:
        return sample(readings, draws[:, 0])
    noise = torch.special.ndtri(torch.tensor(draws).clamp_min(1e-16)).float()
    return readings + (policy.log_std.detach().cpu().exp() * noise).numpy()


class Loop:
    """An agent playing a batch of trials, one for each of `levels`.

    Memory is kept from episode to episode, unless the environment is `forgetful`. With
    `forget_failures` it is cleared after an episode that ends unsolved, as in the limit-cycle
    paper's Algorithm 1. A trial stops being `active`, and stands still, after `episodes` episodes
    or when the caller says so. Actions are the best ones, unless `choose` is given.
    """

    def __init__(
        self,
        agent: Agent,
        env: Trials,
        levels: Integers,
        *,
        forget_failures: bool,
        episodes: int | None = None,
        choose: Callable[[Floats], Actions] | None = None,
    ) -> None:
        env.start(levels)
        self.agent, self.env = agent, env
        self.state: Tensor = agent.policy.initial_state(len(levels))
        self.active = np.ones(len(levels), bool)
        self.initial, self.forgetful = agent.policy.initial_state(1), env.forgetful
        self._forget_failures, self._episodes = forget_failures, episodes
        self._choose = choose or partial(best, continuous=env.continuous)
        self._finished = np.zeros(len(levels), np.int32)

    def step(self) -> Step:
        readings = self.agent.step(self.state, self.env.observation, self.active)
        actions = self._choose(readings[:, : self.env.action_count])
        outcome = self.env.step(actions, self.active)
        if self.forgetful or self._forget_failures:
            cleared = outcome.ended if self.forgetful else outcome.ended > outcome.solved
            if cleared.any():
                self.state[torch.from_numpy(cleared)] = self.initial
        if self._episodes is not None:
            self._finished += outcome.ended
            self.active &= self._finished < self._episodes
        return Step(readings, actions, *outcome)

    def renew(self, rows: Integers) -> None:
        """Start afresh in rows where the environment has begun new trials."""
        self.state[rows], self.active[rows], self._finished[rows] = self.initial, True, 0

    def run(self, steps: int) -> None:
        """Take `steps` steps, or fewer if every trial stops."""
        for _ in range(steps):
            if not self.active.any():
                break
            self.step()
