"""Judges a claim: does its bootstrap interval clear that of the strongest control?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis.canonical import Matrix

RESAMPLES = 1000
MIN_SAMPLES = 10  # a bootstrap over fewer is too narrow to trust
_BATCH = 2**22  # weights in memory at a time


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        return cls(value, value, value)

    @classmethod
    def of(cls, value: Any, draws: Matrix) -> "Estimate":
        return cls(float(value), *np.percentile(draws, [2.5, 97.5]).tolist())


@dataclass(frozen=True)
class Verdict:
    """`estimate` is of `measure`, over `samples` distinct `unit`. It is None if there were none."""

    claim: str
    outcome: Literal["holds", "fails", "can't tell"]
    measure: str
    samples: int
    unit: str
    estimate: Estimate | None = None
    control: str | None = None
    control_estimate: Estimate | None = None
    note: str | None = None


def resampled(statistic: Callable[[Matrix], Matrix], samples: int) -> Matrix:
    """`statistic(weights)` for every resample; `weights` is how often each sample was drawn."""
    random, batch = np.random.default_rng(0), max(_BATCH // samples, 1)
    draws = []
    for first in range(0, RESAMPLES, batch):
        picks = random.integers(samples, size=(min(batch, RESAMPLES - first), samples))
        weights = np.array([np.bincount(row, minlength=samples) for row in picks], np.float64)
        draws.append(statistic(weights))
    return np.concatenate(draws)


def mean_of(values: NDArray[Any]) -> Estimate:
    """The mean of independent `values`."""
    draws = resampled(lambda weights: weights @ values / len(values), len(values))
    return Estimate.of(values.mean(), draws)


@dataclass(frozen=True)
class Claim:
    """That `measure` is above its controls, or with `below`, under them."""

    text: str
    measure: str
    below: bool = False
    unit: str = "levels"

    def judge(self, estimate: Estimate, controls: Mapping[str, Estimate], samples: int) -> Verdict:
        """It holds if its interval clears every control's, and fails if one control's clears it."""

        def ends(of: Estimate) -> tuple[float, float]:
            return (-of.high, -of.low) if self.below else (of.low, of.high)

        worst, best = ends(estimate)
        beaten_by = [name for name, control in controls.items() if best <= ends(control)[0]]
        strongest = max(beaten_by or controls, key=lambda name: ends(controls[name])[1])
        outcome: Any = "can't tell"
        if samples >= MIN_SAMPLES and (beaten_by or worst > ends(controls[strongest])[1]):
            outcome = "fails" if beaten_by else "holds"
        evidence = estimate, strongest, controls[strongest]
        return Verdict(self.text, outcome, self.measure, samples, self.unit, *evidence)

    def judge_means(
        self, values: NDArray[Any], controls: Mapping[str, NDArray[Any] | float]
    ) -> Verdict:
        """From a value for each level. A control has its own values, or is a fixed number."""
        if not all(np.size(sample) for sample in (values, *controls.values())):
            return self.untested()
        bars = {
            name: mean_of(bar) if isinstance(bar, np.ndarray) else Estimate.exact(bar)
            for name, bar in controls.items()
        }
        return self.judge(mean_of(values), bars, len(values))

    def untested(self, samples: int = 0) -> Verdict:
        return Verdict(self.text, "can't tell", self.measure, samples, self.unit)
