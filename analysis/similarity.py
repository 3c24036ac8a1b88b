"""Representational similarity (J.1): do distances between cycles follow those between paths?"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist, squareform

from rayexp.analysis.alignment import pearson
from rayexp.analysis.canonical import Matrix


def distances(rows: NDArray[Any]) -> Matrix:
    return squareform(pdist(rows))


def similarity(first: Matrix, second: Matrix, weights: Matrix | None = None) -> Matrix:
    """The Pearson correlation of two distance matrices, over pairs of different samples.

    With `[resamples, samples]` weights, one for each resample. A sample that is drawn twice is
    not paired with itself, since those zeros would raise the correlation.
    """
    counts = np.ones((1, len(first))) if weights is None else weights
    terms = 1 - np.eye(len(first)), first, second, first**2, second**2, first * second
    found = pearson(*(((counts @ term) * counts).sum(1) for term in terms))
    return found[0] if weights is None else found
