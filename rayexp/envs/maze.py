"""The partially observed maze of the limit-cycle paper (A.1), as a batch of trials."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from rayexp.custom_models.loop import Flags, Floats, Integers, Outcome, Trials
from rayexp.custom_models.symmetry import Turn
from rayexp.envs.levels import check_levels
from rayexp.envs.maze_layouts import Layouts, check_drawable, draw_layouts

# Actions are up, down, left and right. These are the window bits of the cells that they lead to.
_TARGET_BITS = np.array([1, 7, 3, 5])
_WINDOW_SIZE, _ACTION_COUNT = 9, 4
_WINDOWS = (np.arange(512)[:, None] >> np.arange(_WINDOW_SIZE) & 1).astype(np.float32)
_CELL, _ACTION, _ARRIVED, _CLOCK = range(4)  # the columns of a snapshot
_REWARDED_PATH = 25  # a goal this many steps away is worth a reward of 1


class Tally(NamedTuple):
    """What each trial has done since it started. Lengths are those of solved episodes."""

    steps: Integers
    goals: Integers
    first_length: Integers
    last_length: Integers
    last_goal_step: Integers
    cells_seen: Integers  # distinct cells entered before the first goal
    last_cell: Integers
    idle: Integers  # steps since a goal, or since a new cell before the first goal
    later_spl: Floats  # the sum of shortest / length over solved episodes after the first


class Maze(Trials):
    """The agent sees the 3x3 walls around it and never the goal.

    With `feedback` it also sees its previous action, one-hot, and whether that reached the goal.
    Reaching the goal, or `timeout` steps without it, puts the agent back at the start.
    """

    action_count = _ACTION_COUNT

    def __init__(
        self, size: int = 10, wall_density: float = 0.3, timeout: int = 300, feedback: bool = True
    ) -> None:
        check_drawable(size, wall_density)
        self.size, self.wall_density, self.timeout = size, wall_density, timeout
        self.feedback = feedback
        self.observation_size = _WINDOW_SIZE + (_ACTION_COUNT + 1) * feedback

    def turn(self) -> Turn:
        window = np.rot90(np.arange(_WINDOW_SIZE).reshape(3, 3)).flatten().tolist()
        actions = [_TARGET_BITS.tolist().index(window[bit]) for bit in _TARGET_BITS]
        feedback = [_WINDOW_SIZE + k for k in (*actions, _ACTION_COUNT)]
        return Turn((window + feedback)[: self.observation_size], actions)

    def start(self, levels: Integers) -> None:
        distinct, self._rows = np.unique(levels, return_inverse=True)
        check_levels(distinct)
        self._layouts = draw_layouts(distinct, self.size, self.wall_density, 2**62)
        self._seen = np.zeros((len(levels), self.size**2), bool)
        self.tally = Tally._make(
            [*np.zeros((8, len(levels)), np.int64), np.zeros(len(levels), np.float32)]
        )
        self.observation = np.zeros((len(levels), self.observation_size), np.float32)
        opening = np.zeros((len(levels), 4), np.int64)
        opening[:, _CELL], opening[:, _ACTION] = self._layouts.start[self._rows], -1
        self.restore(opening)

    def step(self, actions: Integers, active: Flags) -> Outcome:
        outcome = Outcome(np.zeros(len(active), np.float32), *np.zeros((2, len(active)), bool))
        _step(
            *(self._layouts, self._rows, self._trials, self.observation),
            *(self.size, self.timeout, actions, active, self._seen, self.tally, outcome),
        )
        return outcome

    def snapshot(self) -> Integers:
        return self._trials.copy()

    def restore(self, snapshot: Integers) -> None:
        self._trials = snapshot.copy()
        _observe_all(self._layouts.windows, self._rows, self._trials, self.observation)

    def position(self) -> Integers:
        return self._coordinates(self._trials[:, _CELL])

    def last_position(self) -> Integers:
        return self._coordinates(self.tally.last_cell)

    def displace(self, active: Flags, random: np.random.Generator) -> None:
        """Any free cell will do but the goal and the agent's own, unless there is no other."""
        trials, cells = np.arange(len(active)), self._trials[:, _CELL]
        draws = np.where(self.walls().reshape(len(active), -1), -2, random.random(self._seen.shape))
        draws[trials, self._layouts.goal[self._rows]], draws[trials, cells] = -2, -1
        cells[active] = draws.argmax(1)[active]
        self.restore(self._trials)

    def one_step(self) -> Flags:
        return np.zeros(len(self._trials), bool)

    def goal(self) -> Integers:
        return self._coordinates(self._layouts.goal[self._rows])

    def shortest(self) -> Integers:
        return self._layouts.shortest[self._rows]

    def free_cells(self) -> Integers:
        return self._layouts.free_cells[self._rows]

    def walls(self) -> Flags:
        """`[trials, size, size]`."""
        return (self._layouts.windows[self._rows] & 16 > 0).reshape(-1, self.size, self.size)

    def _coordinates(self, cells: Integers) -> Integers:
        return np.stack(np.divmod(cells, self.size), 1)


@njit(inline="always")
def _observe(window: int, action: int, arrived: int, observation: Floats, i: int) -> None:
    for k in range(_WINDOW_SIZE):
        observation[i, k] = _WINDOWS[window, k]
    if observation.shape[1] > _WINDOW_SIZE:
        for k in range(_ACTION_COUNT):
            observation[i, _WINDOW_SIZE + k] = k == action
        observation[i, _WINDOW_SIZE + _ACTION_COUNT] = arrived


@njit(cache=True)
def _observe_all(
    windows: NDArray[np.uint16], rows: Integers, trials: Integers, observation: Floats
) -> None:
    for i, trial in enumerate(trials):
        _observe(windows[rows[i], trial[_CELL]], trial[_ACTION], trial[_ARRIVED], observation, i)


@njit(cache=True)
def _step(
    layouts: Layouts,
    rows: Integers,
    trials: Integers,
    observation: Floats,
    size: int,
    timeout: int,
    actions: Integers,
    active: Flags,
    seen: Flags,
    tally: Tally,
    outcome: Outcome,
) -> None:
    moves = np.array([-size, size, -1, 1])
    windows, goals = layouts.windows, layouts.goal
    for i in range(len(trials)):
        if not active[i]:
            continue
        row, action, cell, clock = rows[i], actions[i], trials[i, _CELL], trials[i, _CLOCK] + 1
        cell += moves[action] * (~windows[row, cell] >> _TARGET_BITS[action] & 1)
        arrived = cell == goals[row]
        tally.steps[i] += 1
        discovered = (tally.goals[i] == 0) & ~seen[i, cell]
        tally.cells_seen[i] += discovered
        tally.idle[i] = 0 if discovered | arrived else tally.idle[i] + 1
        seen[i, cell], tally.last_cell[i] = True, cell
        if arrived:
            if tally.goals[i] == 0:
                tally.first_length[i] = tally.steps[i]
            else:
                tally.later_spl[i] += layouts.shortest[row] / clock
            tally.goals[i] += 1
            tally.last_length[i], tally.last_goal_step[i] = clock, tally.steps[i]
            outcome.reward[i] = layouts.shortest[row] / _REWARDED_PATH
            outcome.solved[i] = True
        if arrived or clock >= timeout:
            outcome.ended[i] = True
            cell, clock = layouts.start[row], 0
        trials[i, _CELL], trials[i, _ACTION] = cell, action
        trials[i, _ARRIVED], trials[i, _CLOCK] = arrived, clock
        _observe(windows[row, cell], action, arrived, observation, i)
