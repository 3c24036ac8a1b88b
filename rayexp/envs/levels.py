"""Levels are numbered, and a number's range says which of three disjoint sets it is in."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "validation", "test"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
LEVELS_PER_SPLIT = 2**29


def pick_levels(split: Split, count: int, *seed: int, skip: int = 0) -> NDArray[np.int64]:
    """`count` distinct levels of a split, after the first `skip` of the list that `seed` picks."""
    first = np.random.default_rng(seed).integers(LEVELS_PER_SPLIT) + skip
    return SPLITS.index(split) * LEVELS_PER_SPLIT + (first + np.arange(count)) % LEVELS_PER_SPLIT
