"""Several agents' loops on the same levels, and the alignment of each pair."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayexp.analysis.figures.cycles import examples
from rayexp.analysis.figures.style import Arrays, panels


def loops(arrays: Arrays, names: Sequence[str]) -> Figure:
    drawn = examples(arrays)
    figure, grid = panels(2, len(drawn), 5.8, squeeze=False, height_ratios=(2, 1))
    colors = colormaps["tab10" if len(names) <= 10 else "tab20"]
    for example, (plane, course) in zip(drawn, grid.T, strict=True):
        for k, loop in enumerate(example["loops"]):
            plane.plot(*loop[:, :2].T, color=colors(k), linewidth=1.5)
            plane.plot(*loop[0, :2], "o", color=colors(k), mec="black")
            course.plot(np.linspace(0, 1, len(loop)), loop[:, 0], color=colors(k), linewidth=1.2)
        plane.set(title=f"Level {example['level']}", xlabel="PC 1", ylabel="PC 2")
        course.set(xlabel="Phase", ylabel="PC 1")
    legend = figure.legend(
        grid[1, 0].lines, names, loc="outside lower center", ncols=4, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def alignment(pairs: Sequence[Mapping[str, Any]], names: Sequence[str]) -> Figure:
    figure, (table, modes) = panels(1, 2, 4.2)
    means, numbers = np.full((len(names),) * 2, np.nan), np.arange(len(names))
    for (i, j), pair in zip(combinations(numbers, 2), pairs, strict=True):
        if values := pair["held_out"]:
            means[i, j], means[j, i] = pair["mean_held_out"], pair["untrained"]
            modes.plot(
                np.arange(len(values)) + 1,
                values,
                ".-" if pair["same_core"] else ".--",
                label=f"{i + 1} and {j + 1}",
            )
    table.imshow(means, "Blues", vmin=0, vmax=1.3)
    for i, j in np.argwhere(np.isfinite(means)):
        table.text(
            j, i, f"{means[i, j]:.2f}", ha="center", va="center", fontsize=min(60 / len(names), 11)
        )
    table.set(xticks=numbers, yticks=numbers, xticklabels=numbers + 1, yticklabels=numbers + 1)
    table.set(title="Mean held-out correlation", xlabel="Agent", ylabel="Agent")
    modes.set(
        xlabel="Canonical mode",
        ylabel="Held-out correlation",
        ylim=(min(0, *modes.get_ylim()), 1.03),
    )
    modes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(pairs) <= 10:
        modes.legend(frameon=False, ncols=2)
    return figure
