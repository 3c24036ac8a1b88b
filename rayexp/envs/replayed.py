"""Trials whose future depends only on the actions since their level's start."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.loop import Actions, Flags, Floats, Integers, Outcome, Trials
from rayexp.envs.levels import check_levels

# A snapshot's first columns. The last action and the episode's actions follow.
CLOCK, ENDED, SOLVED, REWARD, _ACTION = range(5)
_PUSHES, _PUSH_STEPS = 4, 4


class Tally(NamedTuple):
    """What each trial has done since it started."""

    steps: Integers
    reward: NDArray[np.float64]


class Replayed(Trials):
    """Those actions are the snapshot. An episode's own ending, or `longest` steps, restarts it."""

    longest: int
    feedback: bool
    rewards_are_seen = False

    def start(self, levels: Integers) -> None:
        count, values = len(levels := np.asarray(levels)), self.action_count
        words = -(-values // 2) if self.continuous else 1
        kind = np.float32 if self.continuous else np.min_scalar_type(values)
        step_bytes = 8 * words if self.continuous else np.dtype(kind).itemsize
        self._first = first = _ACTION + words
        self._trials = np.zeros((count, first + self.longest * step_bytes // 8 + 1), np.int64)
        self._action: Actions = self._trials[:, _ACTION]
        self._history = self._trials[:, first:].view(kind)
        if self.continuous:
            self.exact = slice(REWARD)
            self._action = self._trials[:, _ACTION:first].view(kind)[:, :values]
            self._history = self._history[:, :-2].reshape(count, -1, 2 * words)[..., :values]
        self._before_ending, self._ended = self._trials.copy(), np.zeros(count, bool)
        self.tally = Tally(np.zeros(count, np.int64), np.zeros(count))
        self._prepare(levels)
        self.replace(np.arange(count), levels)

    def replace(self, rows: Integers, levels: Integers) -> None:
        """Begin new trials in these rows."""
        check_levels(levels)
        self.tally.steps[rows] = self.tally.reward[rows] = 0
        self._forget(rows)
        self._load(rows, levels)
        self._observe(rows)

    def step(self, actions: Actions, active: Flags) -> Outcome:
        rows, trials = np.flatnonzero(active), self._trials
        outcome = Outcome(np.zeros(len(active), np.float32), *np.zeros((2, len(active)), bool))
        self._ended = outcome.ended
        if not rows.size:
            return outcome
        actions, clock = actions[rows], trials[rows, CLOCK]
        if self.continuous:
            actions = actions.clip(-1, 1).astype(np.float32)
        reward, ended, solved = self._play(rows, actions)
        ended = ended | (clock + 1 == self.longest)
        outcome.reward[rows], outcome.ended[rows], outcome.solved[rows] = reward, ended, solved
        self.tally.steps[rows] += 1
        self.tally.reward[rows] += reward
        if (over := rows[ended]).size:
            self._before_ending[over] = trials[over]
        self._history[rows, clock] = self._action[rows] = actions
        trials[rows, :REWARD] = np.array([clock + 1, ended, solved]).T
        if self.rewards_are_seen:
            trials[rows, REWARD] = reward.astype(np.float64).view(np.int64)
        if over.size:
            trials[over, CLOCK], self._history[over] = 0, 0
            if self.forgetful:
                self._forget(over)
            self._restart(over)
        self._observe(rows)
        return outcome

    def snapshot(self) -> Integers:
        return self._trials.copy()

    def restore(self, snapshot: Integers) -> None:
        changed = np.flatnonzero((self._trials != snapshot).any(1))
        self._trials[changed] = snapshot[changed]
        self._replay(changed)

    def random_actions(self, random: np.random.Generator, *shape: int) -> Actions:
        if self.continuous:
            return random.uniform(-1, 1, (*shape, self.action_count))
        return random.integers(self.action_count, size=shape)

    def displace(self, active: Flags, random: np.random.Generator) -> None:
        """Hold random actions for a while, unseen by the agent, but stop short of an ending."""
        known, active = self.snapshot(), active.copy()
        for actions in self.random_actions(random, _PUSHES, len(active)).repeat(_PUSH_STEPS, 0):
            before, ended = self.snapshot(), self.step(actions, active).ended
            self.restore(np.where(ended[:, None], before, self._trials))
            active &= ~ended
        self._trials[:, ENDED : self._first] = known[:, ENDED : self._first]
        self._observe(np.arange(len(active)))

    def _last_actions(self, rows: Integers) -> NDArray[Any]:
        """As an agent is told them: one-hot if they are discrete, and zero before the first."""
        last = self._action[rows]
        return last if self.continuous else last[:, None] == np.arange(self.action_count)

    def _forget(self, rows: Integers) -> None:
        self._trials[rows], self._action[rows] = 0, 0 if self.continuous else -1

    def _replay(self, rows: Integers) -> None:
        if rows.size:
            self._restart(rows)
            clocks = self._trials[rows, CLOCK]
            for t in range(clocks.max()):
                moving = rows[t < clocks]
                self._play(moving, self._history[moving, t].astype(self._action.dtype))
            self._observe(rows)

    @abstractmethod
    def _prepare(self, levels: Integers) -> None:
        """Make room for these trials."""

    @abstractmethod
    def _load(self, rows: Integers, levels: Integers) -> None:
        """Put new levels in these rows."""

    @abstractmethod
    def _play(self, rows: Integers, actions: Actions) -> tuple[Floats, Flags, Flags]:
        """Each row's reward, and whether its episode ended, and was solved."""

    @abstractmethod
    def _restart(self, rows: Integers) -> None:
        """Return to the levels' starts."""

    @abstractmethod
    def _observe(self, rows: Integers) -> None:
        """Bring `observation` up to date."""
