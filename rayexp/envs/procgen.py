"""Procgen's 16 games (Cobbe et al., 2020), as a batch of trials."""

from functools import cache
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.loop import Flags, Floats, Integers, Outcome
from rayexp.custom_models.vision import FRAME_SIZE
from rayexp.envs.emulator import ACTIONS, Emulator
from rayexp.envs.games import LONGEST_EPISODE, Game, Mode
from rayexp.envs.replayed import ENDED, REWARD, Replayed
from rayexp.errors import InputError, suggest

_FEEDBACK = ACTIONS + 2


class Procgen(Replayed):
    """An observation is a frame's bytes: 64 rows of 64 RGB pixels.

    With `feedback` it goes on with the previous action, one-hot, and whether that ended the
    episode, and solved it. The game's own ending, or `timeout` steps, restarts the level.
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
        self.longest = min(timeout or LONGEST_EPISODE, LONGEST_EPISODE)

    @property
    def size(self) -> int:
        """The world's longer side, in the tiles that positions count."""
        return _world_size(self.game, self.mode)

    def step(self, actions: Integers, active: Flags) -> Outcome:
        if (chosen := actions[active]).min(initial=0) < 0 or chosen.max(initial=0) >= ACTIONS:
            raise InputError(f"Procgen's actions are numbered from 0 to {ACTIONS - 1}.")
        return super().step(actions, active)

    def position(self) -> Integers:
        return np.array([emulator.position() for emulator in self._emulators.values()])

    def last_position(self) -> Integers:
        """A game doesn't show where an episode's last step led, so this is where it began."""
        now = self.snapshot()
        self.restore(np.where(self._ended[:, None], self._before_ending, now))
        position = self.position()
        self.restore(now)
        return position

    def one_step(self) -> Flags:
        """Which of the trials, which must be at their starts, end at once under every action."""
        start, ending = self.snapshot(), np.ones(len(self._trials), bool)
        for action in range(ACTIONS):
            ending &= self.step(np.full(len(ending), action), ending).ended
        self.restore(start)
        return ending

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
            self.observation[rows, -_FEEDBACK:-2] = self._last_actions(rows)
            self.observation[rows, -2:] = self._trials[rows, ENDED:REWARD]


@cache
def _world_size(game: str, mode: str) -> int:
    return Emulator(game, mode, 0).world_size()
