"""Procgen as the analyses play it: through an agent's encoder, and from memory where it can be."""

from collections import Counter

import numpy as np

from rayexp.custom_models.loop import Flags, Floats, Integers, Outcome
from rayexp.custom_models.vision import FRAME_SIZE
from rayexp.envs.game_tree import GameTree
from rayexp.envs.procgen import Procgen

MAX_TREE_VALUES = 2**26  # past this, the tree starts again


class EncodedProcgen(Procgen):
    """An observation has a frame's features in place of its bytes.

    With `any_ending`, an episode that the game itself ends is reported as solved.
    """

    def __init__(self, game: Procgen, tree: GameTree, any_ending: bool = False) -> None:
        super().__init__(game.game, game.mode, game.timeout, game.feedback)
        self._tree, self._any_ending, self._width = tree, any_ending, tree.features.shape[1]
        self._clearings = tree.clearings
        self.observation_size += self._width - FRAME_SIZE

    def step(self, actions: Integers, active: Flags) -> Outcome:
        if self._tree.size * max(self._width, 128) > MAX_TREE_VALUES:
            self._tree.clear()
        self._find_nodes()
        self._over[:], self._previous = False, self._nodes.copy()
        outcome = super().step(actions, active)
        return outcome._replace(solved=self._over.copy()) if self._any_ending else outcome

    def restore(self, snapshot: Integers) -> None:
        self._find_nodes()
        super().restore(snapshot)

    def position(self) -> Integers:
        self._find_nodes()
        return self._tree.positions(self._nodes, self._seats)

    def last_position(self) -> Integers:
        """Valid straight after a step."""
        return self._tree.positions(np.where(self._ended, self._previous, self._nodes), self._seats)

    def _find_nodes(self) -> None:
        if self._clearings != self._tree.clearings:
            self._clearings = self._tree.clearings
            self._roots[:] = self._tree.roots(self._seats)
            self._replay(np.arange(len(self._nodes)))

    def _prepare(self, levels: Integers) -> None:
        self.observation = np.zeros((len(levels), self.observation_size), np.float32)
        self._levels, self._roots, self._nodes = np.zeros((3, len(levels)), np.int64)
        self._over, self._clearings = np.zeros(len(levels), bool), self._tree.clearings

    def _load(self, rows: Integers, levels: Integers) -> None:
        self._levels[rows], self._seats, taken = levels, [], Counter[int]()
        for level in self._levels.tolist():
            self._seats.append((level, taken[level]))
            taken[level] += 1
        self._roots[:] = self._tree.roots(self._seats)
        self._restart(rows)

    def _play(self, rows: Integers, actions: Integers) -> tuple[Floats, Flags, Flags]:
        self._nodes[rows] = nodes = self._tree.follow(self._nodes[rows], actions, rows, self._seats)
        reward, ended, solved = (self._tree.nodes[k][nodes] for k in ("reward", "ended", "solved"))
        self._over[rows] = ended
        return reward, ended, solved

    def _restart(self, rows: Integers) -> None:
        self._nodes[rows] = self._roots[rows]

    def _observe(self, rows: Integers) -> None:
        frames = self._tree.nodes["frame"][self._nodes[rows]]
        self.observation[rows, : self._width] = self._tree.features[frames]
        super()._observe(rows)
