"""Figures, drawn without pyplot so that they need no display and touch no global state."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[np.float64]]

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#999999"


def learning_curve(rows: Sequence[Mapping[str, float]]) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    steps = [row["steps"] / 1e6 for row in rows]
    for name, color in ("solved", _GREY), ("first_spl", _ORANGE), ("final_spl", _BLUE):
        axes.plot(steps, [row[f"validation.{name}"] for row in rows], ".-", color=color, label=name)
    axes.set(xlabel="Training steps (millions)", ylabel="Score on validation mazes", ylim=(0, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def paths_and_loops(examples: Sequence[Arrays]) -> Figure:
    """The limit-cycle paper's Figure 3, with a row for each example.

    An example has `walls`, `goal`, the `first_path` and `last_path` in rows and columns, and the
    hidden state's `approach` and `loop` on two principal components.
    """
    figure = Figure(figsize=(10.5, 3.3 * len(examples) + 0.3), layout="constrained")
    for example, row in zip(
        examples, figure.subplots(len(examples), 3, squeeze=False), strict=True
    ):
        _path(row[0], example, "First", _ORANGE)
        _path(row[1], example, "Last", _BLUE)
        _loop(row[2], example)
    handles = [*figure.axes[0].get_lines()[1:], *figure.axes[2].get_lines()[:2]]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _path(axes: Axes, example: Arrays, which: str, color: str) -> None:
    path = example[f"{which.lower()}_path"]
    axes.imshow(example["walls"], cmap="Greys", vmin=0, vmax=1.4)
    # A slow shift separates the visits to one cell.
    drawn = path + np.linspace(-1, 1, len(path))[:, None] * min(len(path) / 200, 0.25)
    axes.plot(drawn[:, 1], drawn[:, 0], color=color, linewidth=1.8)
    axes.plot(*path[0, ::-1], "o", color="black", markersize=8, label="Start")
    axes.plot(*example["goal"][::-1], "*", color="gold", mec="black", markersize=16, label="Goal")
    title = f"{which} episode: {len(path) - 1} steps"
    note = f" (shortest {example['shortest']})" if which == "Last" else ""
    axes.set(title=title + note, xticks=[], yticks=[])


def _loop(axes: Axes, example: Arrays) -> None:
    loop = example["loop"]
    closed = np.concatenate([loop, loop[:1]])
    axes.plot(*example["approach"].T, color=_GREY, linewidth=0.6, label="First episodes")
    axes.plot(*closed.T, "o-", color=_BLUE, markersize=4, linewidth=1.8, label="Cycle")
    axes.plot(*loop[0], "o", color="black", markersize=8)
    axes.set(title=f"Hidden state: period {len(loop)}", xlabel="PC 1", ylabel="PC 2")
    axes.spines[["top", "right"]].set_visible(False)
