"""Levels are numbered, and a number's range says which of three disjoint sets it is in."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rayexp.errors import InputError

Split = Literal["train", "validation", "test"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
LEVELS_PER_SPLIT = 2**29


def pick_levels(split: Split, count: int, *seed: int, skip: int = 0) -> NDArray[np.int64]:
    """`count` distinct levels of a split, after the first `skip` of the list that `seed` picks."""
    first = np.random.default_rng(seed).integers(LEVELS_PER_SPLIT) + skip
    return SPLITS.index(split) * LEVELS_PER_SPLIT + (first + np.arange(count)) % LEVELS_PER_SPLIT


def check_levels(levels: NDArray[np.int64]) -> None:
    limit = len(SPLITS) * LEVELS_PER_SPLIT
    if levels.min(initial=0) < 0 or levels.max(initial=0) >= limit:
        raise InputError(f"Levels are numbered from 0 to {limit - 1}.")
