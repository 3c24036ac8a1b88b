"""Draws the maze of a level: independent walls, kept only if the free cells are connected.

A layout is one 64-bit mask of free cells per row, inside a border of walls. Most draws are
rejected, so testing them has to be cheap.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from rayexp.envs.levels import LEVELS_PER_SPLIT
from rayexp.errors import InputError

MAX_SIZE = 62
Masks = NDArray[np.uint64]
_ZERO, _ONE = np.uint64(0), np.uint64(1)


class Layouts(NamedTuple):
    """Cells are numbered row by row. Bit `3 * row + column` of a window is set for a wall."""

    windows: NDArray[np.uint16]  # [levels, cells]: the 3x3 surroundings of each cell
    start: NDArray[np.int64]
    goal: NDArray[np.int64]
    shortest: NDArray[np.int64]  # steps from start to goal; 0 if no maze was found
    free_cells: NDArray[np.int64]


@njit(inline="always")
def _mix(value: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@njit(inline="always")
def _random(stream: Masks) -> np.uint64:
    stream[0] += np.uint64(0x9E3779B97F4A7C15)
    return _mix(stream[0])


@njit(inline="always")
def _neighbours(masks: Masks, row: int) -> np.uint64:
    return masks[row - 1] | masks[row + 1] | (masks[row] << _ONE) | (masks[row] >> _ONE)


@njit(inline="always")
def _has(masks: Masks, cell: int, size: int) -> bool:
    return (masks[cell // size + 1] >> np.uint64(cell % size + 1)) & _ONE == _ONE


@njit(inline="always")
def _draw_walls(free: Masks, size: int, density: int, stream: Masks) -> bool:
    """Fill `free`, giving up at the first isolated cell. `density` is in 65,536ths."""
    inside = ((_ONE << np.uint64(size)) - _ONE) << _ONE
    spare, left = _ZERO, 0
    for row in range(1, size + 1):
        if left < size:
            # Each random word halves the chance so far, adding 1/2 if the density's bit is set.
            spare, left = _ZERO, 64
            for bit in range(16):
                spare = spare | _random(stream) if density >> bit & 1 else spare & _random(stream)
        free[row] = ~(spare << _ONE) & inside
        spare, left = spare >> np.uint64(size), left - size
        if row > 1 and free[row - 1] & ~_neighbours(free, row - 1):
            return False
    return not free[size] & ~_neighbours(free, size)


@njit(inline="always")
def _pick_free(free: Masks, size: int, stream: Masks) -> Any:
    while True:
        cell = np.int64(
            (_random(stream) >> np.uint64(32)) * np.uint64(size * size) >> np.uint64(32)
        )
        if _has(free, cell, size):
            return cell


@njit(inline="always")
def _flood(free: Masks, size: int, start: int, goal: int, reached: Masks, grown: Masks) -> int:
    """The distance from start to goal, or 0 unless every free cell can be reached."""
    reached[:] = 0
    reached[start // size + 1] = _ONE << np.uint64(start % size + 1)
    goal_row, goal_bit = goal // size + 1, _ONE << np.uint64(goal % size + 1)
    distance, added, missing = 0, _ONE, _ZERO
    while added:
        distance += not reached[goal_row] & goal_bit
        added = missing = _ZERO
        for row in range(1, size + 1):
            grown[row] = _neighbours(reached, row) & free[row] & ~reached[row]
        for row in range(1, size + 1):
            reached[row] |= grown[row]
            added |= grown[row]
            missing |= free[row] & ~reached[row]
    return 0 if missing else distance


@njit(cache=True, nogil=True)
def draw_layouts(levels: NDArray[np.int64], size: int, density: float, attempts: int) -> Layouts:
    """Draw each level's maze, from its number alone, in at most `attempts` tries.

    A hash of walls, start and goal assigns every possible maze to one split, and a level only takes
    a maze of its own split. So the splits share no maze even where there are few to choose from.
    """
    windows = np.zeros((len(levels), size * size), np.uint16)
    starts, goals, shortest, free_cells = np.zeros((4, len(levels)), np.int64)
    free, reached, grown = np.zeros((3, size + 2), np.uint64)
    stream = np.zeros(1, np.uint64)
    for i, level in enumerate(levels):
        stream[0] = _mix(np.uint64(level))
        for _ in range(attempts):
            if not _draw_walls(free, size, round(density * 65536), stream) or not free.any():
                continue
            digest = _ZERO
            for mask in free:
                digest = _mix(digest + mask)
            for _ in range(64):
                start, goal = _pick_free(free, size, stream), _pick_free(free, size, stream)
                split = _mix(digest + np.uint64(start * size * size + goal)) % np.uint64(3)
                if start != goal and split == level // LEVELS_PER_SPLIT:
                    starts[i], goals[i] = start, goal
                    shortest[i] = _flood(free, size, start, goal, reached, grown)
                    break
            if shortest[i]:
                break
        for row in range(size):
            for column in range(size):
                window: Any = 0
                for k in range(3):
                    window |= np.int64(~free[row + k] >> np.uint64(column) & np.uint64(7)) << 3 * k
                windows[i, row * size + column] = window
                free_cells[i] += not window & 16
    return Layouts(windows, starts, goals, shortest, free_cells)


@cache
def check_drawable(size: int, density: float) -> None:
    """Refuse mazes that take over a million draws each, which is a fraction of a second."""
    if not 3 <= size <= MAX_SIZE or not 0 <= density < 1:
        raise InputError(f"A maze needs a size from 3 to {MAX_SIZE} and a wall density below 1.")
    if not draw_layouts(np.arange(3) * LEVELS_PER_SPLIT, size, density, 10**6).shortest.all():
        raise InputError(
            f"Mazes of env.size={size} and env.wall_density={density} are almost never "
            "connected. Lower either."
        )
