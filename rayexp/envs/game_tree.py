"""Remembers the Procgen episodes that have been played, so that a repeat costs only a lookup.

A node is a level and the actions since its start. An emulator catches up with a node only when a
trial leaves the known tree, and the encoder runs once for each distinct frame.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.loop import Integers
from rayexp.custom_models.vision import Sight
from rayexp.envs.emulator import ACTIONS, Emulator

Seat = tuple[int, int]  # a level, and which of its trials: each seat has an emulator

_NODE = np.dtype(
    [
        *((name, "i4") for name in ("parent", "action", "frame")),
        *(("reward", "f4"), ("ended", "?"), ("solved", "?"), ("placed", "?")),
        *(("children", "i4", ACTIONS), ("position", "i4", 2)),
    ],
    align=True,
)


class GameTree:
    """`nodes` are indexed from 1, so 0 is none. A node's `frame` is its row of `features`."""

    def __init__(self, game: str, mode: str, sight: Sight) -> None:
        self._game, self._sight = (game, mode), sight
        self._emulators: dict[Seat, Emulator] = {}
        self.clearings = 0
        self.clear()

    def clear(self) -> None:
        self.size, self.nodes = 1, np.zeros(1024, _NODE)
        self.features = np.empty((1024, self._sight.size), np.float32)
        self._roots: dict[int, int] = {}
        self._standing: dict[Seat, int] = {}
        self._frames: dict[int, int] = {}
        self._unseen: list[bytes] = []
        self.clearings += 1

    def roots(self, seats: list[Seat]) -> list[int]:
        for seat in seats:
            if seat[0] not in self._roots:
                frame = self._frame(self._emulator_at(0, seat))
                self._roots[seat[0]] = self._standing[seat] = self._add(0, 0, frame, 0, 0, 0)
        self._encode()
        return [self._roots[level] for level, _ in seats]

    def follow(self, nodes: Integers, actions: Integers, rows: Integers, seats: list[Seat]) -> Any:
        """Where each action leads. `rows` says which seat each node is in."""
        reached = self.nodes["children"][nodes, actions]
        for k in np.flatnonzero(reached == 0).tolist():
            node, action, seat = int(nodes[k]), int(actions[k]), seats[rows[k]]
            if not (child := self.nodes["children"][node, action]):
                emulator = self._emulator_at(node, seat)
                reward, ended, solved = emulator.act(action)
                frame = 0 if ended else self._frame(emulator)
                self._standing[seat] = child = self._add(node, action, frame, reward, ended, solved)
                self.nodes["children"][node, action] = child
            reached[k] = child
        self._encode()
        return reached

    def positions(self, nodes: Integers, seats: list[Seat]) -> Integers:
        """Reading one costs more than a step, so it is done only when asked for."""
        for row in np.flatnonzero(~self.nodes["placed"][nodes]).tolist():
            if not (node := self.nodes[nodes[row]])["placed"]:
                node["position"] = self._emulator_at(int(nodes[row]), seats[row]).position()
                node["placed"] = True
        return self.nodes["position"][nodes].astype(np.int64)

    def _emulator_at(self, node: int, seat: Seat) -> Emulator:
        emulator, standing = self._emulators.get(seat), self._standing.get(seat, -1)
        self._standing[seat], actions = node, []
        while node != standing and (parent := int(self.nodes["parent"][node])):
            actions.append(int(self.nodes["action"][node]))
            node = parent
        if emulator is None:
            self._emulators[seat] = emulator = Emulator(*self._game, seat[0])
        elif node != standing:
            emulator.restart()
        for action in reversed(actions):
            emulator.act(action)
        return emulator

    def _frame(self, emulator: Emulator) -> int:
        """Frames are told apart by a 64-bit hash."""
        known, pixels = len(self._frames), emulator.frame.tobytes()
        if (row := self._frames.setdefault(hash(pixels), known)) == known:
            self._unseen.append(pixels)
        return row

    def _encode(self) -> None:
        if self._unseen:
            count, end = len(self._unseen), len(self._frames)
            frames = np.frombuffer(bytearray().join(self._unseen), np.uint8).reshape(count, -1)
            self.features, self._unseen = _with_room(self.features, end), []
            self.features[end - count : end] = self._sight(frames)

    def _add(self, *fields: float) -> int:
        self.size += 1
        self.nodes = _with_room(self.nodes, self.size)
        self.nodes[self.size - 1] = *fields, False, 0, 0
        return self.size - 1


def _with_room(array: NDArray[Any], rows: int) -> NDArray[Any]:
    return array if rows <= len(array) else np.resize(array, (2 * rows, *array.shape[1:]))
