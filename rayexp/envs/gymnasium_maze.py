"""One maze trial as a Gymnasium environment, `rayexp/Maze-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from rayexp.custom_models.loop import Floats
from rayexp.envs.levels import LEVELS_PER_SPLIT, SPLITS, Split
from rayexp.envs.maze import Maze


class GymnasiumMaze(gymnasium.Env[Floats, int]):
    """A Gymnasium episode is a whole trial of `trial_steps`, so memory is kept across goals.

    `reset` draws a level of `split`, or plays `options["level"]`. Other keywords are `Maze`'s.
    """

    def __init__(self, split: Split = "train", trial_steps: int = 256, **settings: Any) -> None:
        if split not in SPLITS:
            raise ValueError(f"split={split!r} must be one of {', '.join(SPLITS)}.")
        self.maze = Maze(**settings)
        self.observation_space = Box(0, 1, (self.maze.observation_size,))
        self.action_space = Discrete(self.maze.action_count)
        self._first_level = SPLITS.index(split) * LEVELS_PER_SPLIT
        self._trial_steps, self._active = trial_steps, np.ones(1, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        drawn = self._first_level + int(self.np_random.integers(LEVELS_PER_SPLIT))
        level = (options or {}).get("level", drawn)
        self.maze.start(np.array([level]))
        return self.maze.observation[0].copy(), {"level": level}

    def step(self, action: int) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.maze.action_count:
            raise ValueError(f"action={action} must be 0 (up), 1 (down), 2 (left) or 3 (right).")
        outcome = self.maze.step(np.array([action], np.int64), self._active)
        truncated = bool(self.maze.tally.steps[0] >= self._trial_steps)
        info = {"episode_ended": bool(outcome.ended[0]), "solved": bool(outcome.solved[0])}
        return self.maze.observation[0].copy(), float(outcome.reward[0]), False, truncated, info
