"""The few principal components on which states are drawn."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def projection(states: NDArray[Any], dimensions: int) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Maps `[..., size]` onto the leading components of `states`, and zeros past the last."""
    center = states.mean(0)
    axes = np.linalg.svd(states - center, full_matrices=False).Vh[:dimensions]
    frame = np.pad(axes, ((0, dimensions - len(axes)), (0, 0))).T
    return lambda points: (points - center) @ frame
