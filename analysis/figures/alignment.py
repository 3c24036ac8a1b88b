"""The figures of the alignment and injection analyses."""

from collections.abc import Mapping
from itertools import product

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayexp.analysis.figures.style import BLUE, GREEN, GREY, ORANGE, Arrays, panels

SIDES = {"neural": "Cycles", "behavior": "Behaviour"}
COLORINGS = {
    "distance": ("viridis", "Start to goal (cells)"),
    "angle": ("twilight", "Direction of the goal (degrees)"),
}


def spectrum(arrays: Arrays) -> Figure:
    """Figures 9, 20 and 21: the canonical correlations and their controls."""
    figure, axes = panels(1, 1, 3.8)
    modes = np.arange(1, len(arrays["held_out"]) + 1)
    axes.fill_between(modes, *arrays["interval"], color=BLUE, alpha=0.2, linewidth=0)
    for name, style, color, label in (
        ("held_out", "o-", BLUE, "Trained, held out"),
        ("in_sample", "--", BLUE, "Trained, in sample"),
        ("untrained", "o-", ORANGE, "Untrained, same drive"),
        ("pseudo", "o-", GREEN, "Pseudo-manifold"),
        ("permutation", "-", GREY, "Permutations' 97.5th percentile"),
    ):
        axes.plot(modes, arrays[name], style, color=color, label=label)
    axes.axhline(0.7, color="black", linewidth=0.7, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Canonical mode", ylabel="Correlation")
    axes.set_ylim(top=1.03)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def correspondence(arrays: Arrays) -> Figure:
    """Figure 7: a few fields, and where they and their cycles lie on the two manifolds."""
    figure = Figure(figsize=(10.5, 3.9), layout="constrained")
    grid = figure.subplot_mosaic(
        [["A", "B", *SIDES], ["C", "D", *SIDES]], width_ratios=(1, 1, 2, 2)
    )
    examples = dict(zip("ABCD", arrays["examples"], strict=True))
    for letter, field in zip(examples, arrays["example_fields"], strict=True):
        grid[letter].imshow(field**4, cmap="magma")
        grid[letter].plot(*(np.array(field.shape) - 1) / 2, "o", color="black", markersize=4)
        grid[letter].set(title=letter, xticks=[], yticks=[])
    for side, title in SIDES.items():
        (x, y), axes = arrays[side][:, :2].T, grid[side]
        axes.scatter(x, y, 3, arrays["distance"], alpha=0.6, linewidths=0)
        for letter, row in examples.items():
            box = {"boxstyle": "circle", "facecolor": "white"}
            axes.text(x[row], y[row], letter, ha="center", va="center", bbox=box)
        axes.set(title=title, xlabel="Mode 1", ylabel="Mode 2")
    return figure


def manifolds(arrays: Arrays) -> Figure:
    """Figures 8, 17 and 18."""
    figure, grid = panels(4, 4, 9.4)
    for (coloring, (colors, label)), rows in zip(
        COLORINGS.items(), (grid[:2], grid[2:]), strict=True
    ):
        for (side, title), row in zip(SIDES.items(), rows, strict=True):
            for k, axes in enumerate(row):
                x, y = arrays[side][:, 2 * k : 2 * k + 2].T
                dots = axes.scatter(x, y, 3, arrays[coloring], cmap=colors, linewidths=0)
                axes.set_title(f"{title}: modes {2 * k + 1}, {2 * k + 2}", fontsize=10)
                axes.set(xticks=[], yticks=[])
        figure.colorbar(dots, ax=rows, label=label, shrink=0.8)
    return figure


def similarity(arrays: Arrays) -> Figure:
    """Figure 19."""
    figure, row = panels(1, 4, 3)
    titles = {
        "behavior": "Behaviour",
        "trained": "Trained",
        "untrained": "Untrained, same drive",
        "pseudo-manifold": "Pseudo-manifold",
    }
    for (name, title), axes in zip(titles.items(), row, strict=True):
        axes.imshow(arrays[f"rsa/{name}"], cmap="magma")
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def sweep(arrays: Arrays) -> Figure:
    """Figure 22."""
    radii, norms = arrays["sweep_radii"], arrays["sweep_norms"]
    figure, grid = panels(len(norms), len(radii), 5.6, sharex=True, sharey=True)
    modes = np.arange(1, arrays["sweep"].shape[-1] + 1)
    for (i, radius), (j, norm) in product(enumerate(radii), enumerate(norms)):
        axes = grid[j, i]
        axes.plot(modes, arrays["sweep"][i, j], ".-", color=BLUE, label="Trained")
        axes.plot(modes, arrays["untrained_sweep"][i, j], ".-", color=ORANGE, label="Untrained")
        axes.set_title(f"Radius {radius:g}, L{norm}", fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    grid[0, 0].set_ylim(min(grid[0, 0].get_ylim()[0], 0), 1.05)
    figure.supxlabel("Canonical mode")
    figure.supylabel("Held-out correlation")
    figure.legend(handles=grid[0, 0].lines, loc="outside upper center", ncols=2, frameon=False)
    return figure


def convergence(arrays: Arrays, conditions: Mapping[str, str]) -> Figure:
    """Figure 23. The last bar counts the trials that never converged."""
    figure, grid = panels(2, 4, 5, sharey=True)
    longest = max(arrays[f"{name}/convergence"].max() for name in conditions)
    edges = np.array([0, *2 ** np.arange(max(int(longest).bit_length(), 4) + 1)])
    for (name, title), axes in zip(conditions.items(), grid.flat, strict=False):
        times = arrays[f"{name}/convergence"]
        counts = np.histogram(times[times >= 0], edges)[0]
        axes.bar(np.arange(len(counts)), counts, 1, align="edge", color=BLUE)
        axes.bar(len(edges) + 0.5, np.sum(times < 0), 1, color=ORANGE)
        ticks = np.arange(0, len(edges) - 1, 3)
        axes.set_xticks([*ticks, len(edges) + 0.5], [*edges[ticks], "never"], fontsize=9)
        axes.set_title(title.capitalize(), fontsize=10)
    for axes in grid.flat[len(conditions) :]:
        axes.set_visible(False)
    figure.supxlabel("Steps to converge")
    figure.supylabel("Trials")
    return figure
