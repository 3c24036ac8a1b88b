"""Fixed points among the states that an agent visits, and its Lyapunov spectrum."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayexp.analysis.figures.cycles import examples
from rayexp.analysis.figures.style import BLUE, GREEN, GREY, ORANGE, Arrays, panels, unit_circle

_MOST_INPUTS = 4


def fixed_points(arrays: Arrays) -> Figure:
    """A column for each observation that was held."""
    held = examples({key: values for key, values in arrays.items() if "/" in key})[:_MOST_INPUTS]
    figure, grid = panels(2, len(held), 6.4, squeeze=False)
    for k, (found, (plane, circle)) in enumerate(zip(held, grid.T, strict=True)):
        plane.plot(*arrays["visited"].T, ".", color=GREY, markersize=2, label="Visited")
        unit_circle(circle)
        for label, rows, mark, color in (
            ("Stable", found["stable"], "o", GREEN),
            ("Unstable", found["fixed"] & ~found["stable"], "X", ORANGE),
            ("Slow", ~found["fixed"], "^", BLUE),
        ):
            plane.plot(*found["points"][rows].T, mark, color=color, markersize=8, label=label)
            values = found["eigenvalues"][rows].ravel()
            circle.plot(values.real, values.imag, ".", color=color, markersize=3)
        title = f"Common observation {k}" if k else "Mean observation"
        plane.set(title=title, xlabel="PC 1", ylabel="PC 2")
    figure.legend(handles=grid[0, 0].lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


def spectrum(arrays: Arrays) -> Figure:
    figure, axes = panels(1, 1)
    for name, color, label in ("exponents", BLUE, "Trained"), ("untrained", ORANGE, "Untrained"):
        ranks, values = np.arange(1, arrays[name].shape[1] + 1), arrays[name]
        axes.fill_between(ranks, values.min(0), values.max(0), color=color, alpha=0.2, linewidth=0)
        axes.plot(ranks, values.mean(0), ".-", color=color, label=label)
    axes.axhline(0, color="black", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Exponent's rank", ylabel="Lyapunov exponent per step")
    axes.legend(frameon=False)
    return figure
