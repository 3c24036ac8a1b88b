"""Procgen's 16 games (Cobbe et al., 2020), as a batch of trials."""

from functools import cache
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.loop import Flags, Floats, Integers, Outcome
from rayexp.custom_models.vision import FRAME_SIZE
from rayexp.envs.emulator import ACTIONS, Emulator
from rayexp.envs.games import LONGEST_EPISODE, Game, Mode
from rayexp.envs.levels import check_levels
from rayexp.errors import InputError, suggest

_CLOCK, _ACTION, _ENDED, _SOLVED, _HISTORY = range(5)  # the columns of a snapshot
_FEEDBACK = ACTIONS + 2
_PUSHES, _PUSH_STEPS = 4, 4


class Tally(NamedTuple):
    """What each trial has done since it started."""

    steps: Integers
    reward: NDArray[np.float64]


class Procgen:
    """An observation is a frame's bytes: 64 rows of 64 RGB pixels.

    With `feedback` it goes on with the previous action, one-hot, and whether that ended the
    episode, and solved it. The game's own ending, or `timeout` steps, restarts the level.

    A level's future depends only on the actions since its start, so those are its snapshot.
    """

    action_count = ACTIONS
    observation: NDArray[Any]

    def __init__(
        self, game: Game, mode: Mode = "easy", timeout: int | None = None, feedback: bool = True
    ) -> None:
        for word, choices in (game, get_args(Game)), (mode, get_args(Mode)):
            if word not in choices:
                raise InputError(f"Procgen has no {word!r}. {suggest(str(word), choices)}")
        self.game, self.mode, self.timeout, self.feedback = game, mode, timeout, feedback
        self.observation_size = FRAME_SIZE + _FEEDBACK * feedback

    @property
    def size(self) -> int:
        """The world's longer side, in the tiles that positions count."""
        return _world_size(self.game, self.mode)

    def start(self, levels: Integers) -> None:
        levels = np.asarray(levels)
        longest = min(self.timeout or LONGEST_EPISODE, LONGEST_EPISODE)
        self._trials = np.zeros((len(levels), _HISTORY + longest // 8 + 1), np.int64)
        self._history = self._trials[:, _HISTORY:].view(np.uint8)
        self._before_ending, self._ended = self._trials.copy(), np.zeros(len(levels), bool)
        self.tally = Tally(np.zeros(len(levels), np.int64), np.zeros(len(levels)))
        self._prepare(levels)
        self.replace(np.arange(len(levels)), levels)

    def replace(self, rows: Integers, levels: Integers) -> None:
        """Begin new trials in these rows."""
        check_levels(levels)
        self._trials[rows] = self.tally.steps[rows] = self.tally.reward[rows] = 0
        self._trials[rows, _ACTION] = -1
        self._load(rows, levels)
        self._observe(rows)

    def step(self, actions: Integers, active: Flags) -> Outcome:
        rows, trials = np.flatnonzero(active), self._trials
        outcome = Outcome(np.zeros(len(active), np.float32), *np.zeros((2, len(active)), bool))
        self._ended = outcome.ended
        if not rows.size:
            return outcome
        actions, clock = actions[rows], trials[rows, _CLOCK]
        if actions.min() < 0 or actions.max() >= ACTIONS:
            raise InputError(f"Procgen's actions are numbered from 0 to {ACTIONS - 1}.")
        reward, ended, solved = self._play(rows, actions)
        ended = ended | (clock + 1 == self.timeout)
        outcome.reward[rows], outcome.ended[rows], outcome.solved[rows] = reward, ended, solved
        self.tally.steps[rows] += 1
        self.tally.reward[rows] += reward
        if (over := rows[ended]).size:
            self._before_ending[over] = trials[over]
        self._history[rows, clock] = actions
        trials[rows, :_HISTORY] = np.array([clock + 1, actions, ended, solved]).T
        if over.size:
            trials[over, _CLOCK], self._history[over] = 0, 0
            self._restart(over)
        self._observe(rows)
        return outcome

    def snapshot(self) -> Integers:
        return self._trials.copy()

    def restore(self, snapshot: Integers) -> None:
        changed = np.flatnonzero((self._trials != snapshot).any(1))
        self._trials[changed] = snapshot[changed]
        self._replay(changed)

    def position(self) -> Integers:
        return np.array([emulator.position() for emulator in self._emulators.values()])

    def last_position(self) -> Integers:
        """A game doesn't show where an episode's last step led, so this is where it began."""
        now = self.snapshot()
        self.restore(np.where(self._ended[:, None], self._before_ending, now))
        position = self.position()
        self.restore(now)
        return position

    def displace(self, active: Flags, random: np.random.Generator) -> None:
        """Hold random actions for a while, unseen by the agent, but stop short of an ending."""
        known, active = self.snapshot(), active.copy()
        for actions in random.integers(ACTIONS, size=(_PUSHES, len(active))).repeat(_PUSH_STEPS, 0):
            before, ended = self.snapshot(), self.step(actions, active).ended
            self.restore(np.where(ended[:, None], before, self._trials))
            active &= ~ended
        self._trials[:, _ACTION:_HISTORY] = known[:, _ACTION:_HISTORY]
        self._observe(np.arange(len(active)))

    def one_step(self) -> Flags:
        """Which of the trials, which must be at their starts, end at once under every action."""
        start, ending = self.snapshot(), np.ones(len(self._trials), bool)
        for action in range(ACTIONS):
            ending &= self.step(np.full(len(ending), action), ending).ended
        self.restore(start)
        return ending

    def _replay(self, rows: Integers) -> None:
        if rows.size:
            self._restart(rows)
            clocks = self._trials[rows, _CLOCK]
            for t in range(clocks.max()):
                moving = rows[t < clocks]
                self._play(moving, self._history[moving, t].astype(np.int64))
            self._observe(rows)

    def _prepare(self, levels: Integers) -> None:
        self.observation = np.zeros((len(levels), self.observation_size), np.uint8)
        self._emulators: dict[int, Emulator] = {}

    def _load(self, rows: Integers, levels: Integers) -> None:
        for row, level in zip(rows.tolist(), levels.tolist(), strict=True):
            self._emulators[row] = Emulator(self.game, self.mode, level, self.observation[row])

    def _play(self, rows: Integers, actions: Integers) -> tuple[Floats, Flags, Flags]:
        pairs = zip(rows.tolist(), actions.tolist(), strict=True)
        reward, ended, solved = np.array([self._emulators[row].act(a) for row, a in pairs], "f").T
        return reward, ended > 0, solved > 0

    def _restart(self, rows: Integers) -> None:
        for row in rows.tolist():
            self._emulators[row].restart()

    def _observe(self, rows: Integers) -> None:
        if self.feedback:
            known = self._trials[rows, :_HISTORY]
            self.observation[rows, -_FEEDBACK:-2] = known[:, [_ACTION]] == np.arange(ACTIONS)
            self.observation[rows, -2:] = known[:, _ENDED:]


@cache
def _world_size(game: str, mode: str) -> int:
    return Emulator(game, mode, 0).world_size()
