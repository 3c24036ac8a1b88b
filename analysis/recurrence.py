"""Loops in a recorded trajectory, which may be noisy and can't be run on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.fft import irfft, next_fast_len, rfft
from scipy.signal import lfilter

from rayexp.analysis.canonical import Matrix

MIN_STEPS = 12
_AS_GOOD, _NEGLIGIBLE = 1.5, 1e-3  # a multiple of the best lag's mismatch, and a share of variance
_COMPONENTS = 16


class Recurrence(NamedTuple):
    """`mismatch` is 0 for an exact repeat, and about 1 for unrelated states."""

    period: int
    mismatch: float


def recurrence(states: NDArray[Any], tolerance: float) -> Recurrence | None:
    """The shortest lag at which `[steps, size]` states repeat, if it fits twice.

    As in YIN (de Cheveigné and Kawahara, 2002), a lag's mean squared distance is divided by the
    mean over all lags up to it, so that a trajectory which merely moves slowly doesn't count.
    """
    steps, values = len(states), states - states.mean(0, np.float64)
    lags, length = np.arange(1, steps // 2 + 2), next_fast_len(2 * steps, True)
    products = irfft((np.abs(rfft(values, length, 0)) ** 2).sum(1), length)[lags]
    energy = np.cumsum([0, *(values**2).sum(1)])
    distance = (energy[steps - lags] + energy[-1] - energy[lags] - 2 * products) / (steps - lags)
    mismatch = distance.clip(0) / (distance.cumsum() / lags).clip(1e-300)
    inner = mismatch[1:-1]
    dips = (inner <= mismatch[:-2]) & (inner <= mismatch[2:]) & (inner <= tolerance)
    if not dips.any():
        return None
    first = np.argmax(dips & (inner <= _AS_GOOD * inner[dips].min() + _NEGLIGIBLE))
    return Recurrence(int(lags[first + 1]), float(inner[first]))


def mean_loop(states: NDArray[Any], period: int) -> Matrix:
    """`[period, size]`: each phase's mean over the last whole periods."""
    return states[len(states) % period :].reshape(-1, period, states.shape[1]).mean(0)


def surrogate(states: NDArray[Any], random: np.random.Generator) -> Matrix:
    """Noise whose leading components have these states' variances and one-step correlations."""
    left, spreads, _ = np.linalg.svd(states - states.mean(0), full_matrices=False)
    columns = []
    for component, spread in zip(left.T[:_COMPONENTS], spreads, strict=False):
        kept, noise = float(component[1:] @ component[:-1]), random.standard_normal(len(states))
        first = [kept * random.standard_normal()]
        columns.append(
            spread * lfilter([max(1 - kept**2, 0) ** 0.5], [1, -kept], noise, zi=first)[0]
        )
    return np.column_stack(columns)
