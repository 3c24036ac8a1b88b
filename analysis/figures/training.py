"""Scores and dynamics over the course of training."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from rayexp.analysis.figures.style import BLUE, GREY, ORANGE, Arrays, panels


def learning_curve(rows: Sequence[Mapping[str, float]]) -> Figure:
    figure, axes = panels(1, 1)
    steps = [row["steps"] / 1e6 for row in rows]
    top: float | None = 1.02
    lines = {"solved": GREY, "first_spl": ORANGE, "final_spl": BLUE}
    if "validation.mean_return" in rows[0]:
        lines, top = {"mean_return": BLUE}, None
    for name, color in lines.items():
        axes.plot(steps, [row[f"validation.{name}"] for row in rows], ".-", color=color, label=name)
    axes.set(xlabel="Training steps (millions)", ylabel="Score on validation levels")
    axes.set_ylim(min(axes.get_ylim()[0], 0), top)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def emergence(arrays: Arrays) -> Figure:
    figure, (left, right) = panels(1, 2, sharex=True)
    steps = arrays["steps"] / 1e6
    for axes, name, color, label in (
        (left, "validated", BLUE, None),
        (right, "alignment", BLUE, "Trained"),
        (right, "untrained_alignment", ORANGE, "Untrained, same drive"),
    ):
        value, low, high = arrays[name].T
        spread = np.maximum([value - low, high - value], 0)
        axes.errorbar(steps, value, spread, fmt="o-", color=color, label=label, capsize=3)
        axes.set(xlabel="Training steps (millions)", ylim=(-0.03, 1.03))
    first = steps[steps > 0].min(initial=np.inf)
    if len(steps) > 2:
        left.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(first)), linscale=0.4)
        left.xaxis.set_major_formatter("{x:g}")
        left.set_xlim(-first / 10, steps.max() * 1.4)
    left.set(ylabel="Levels with a validated cycle")
    right.set(ylabel="Mean held-out correlation")
    right.legend(frameon=False)
    return figure
