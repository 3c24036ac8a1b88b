"""An agent's paths in a level, beside the loop of its hidden state."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rayexp.analysis.figures.games import draw_level
from rayexp.analysis.figures.style import BLUE, GREY, ORANGE, Arrays, closed, panels


def examples(arrays: Arrays) -> list[Arrays]:
    """From arrays named `NUMBER/name`."""
    drawn: dict[str, dict[str, Any]] = {}
    for key, values in arrays.items():
        index, name = key.split("/")
        drawn.setdefault(index, {})[name] = values
    return list(drawn.values())


def paths_and_loops(arrays: Arrays) -> Figure:
    """The limit-cycle paper's Figure 3, with a row for each example.

    An example has a maze's `walls` and `goal` or a game's `frames`, the `first_path` and
    `last_path` in rows and columns, and the state's `approach` and `loop` on principal components.
    """
    drawn = examples(arrays)
    figure = Figure(figsize=(10.5, 3.3 * len(drawn) + 0.3), layout="constrained")
    for example, row in zip(drawn, figure.subplots(len(drawn), 3, squeeze=False), strict=True):
        if "frames" in example:
            draw_level(row[0], example)
            row[0].set_title("First frame")
            _game_paths(row[1], example)
        elif "walls" not in example:
            _units(row[0], example)
            (_game_paths if np.ptp(example["first_path"]) else _actions)(row[1], example)
        else:
            _path(row[0], example, "First", ORANGE)
            _path(row[1], example, "Last", BLUE)
        _loop(row[2], example)
    marks = figure.axes[0].get_lines()[1:] or figure.axes[1].get_lines()
    handles = [line for line in marks if not str(line.get_label()).startswith("_")]
    handles += figure.axes[2].get_lines()[:2]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    return figure


def recorded_loops(arrays: Arrays) -> Figure:
    drawn = examples(arrays)
    figure, rows = panels(len(drawn), 3, 3.3 * len(drawn), squeeze=False)
    for example, (units, behavior, loop) in zip(drawn, rows, strict=True):
        _units(units, example)
        if "path" in example:
            behavior.plot(*example["whole_path"].T, color=GREY, linewidth=0.6)
            behavior.plot(*example["path"].T, ".-", color=BLUE)
            behavior.set(title="The path, and its last period", xlabel="x", ylabel="y")
        else:
            behavior.plot(example["components"])
            behavior.set(title="Three components, at the end", xlabel="Step")
        _loop(loop, example)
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


def _game_paths(axes: Axes, example: Arrays) -> None:
    paths = example["first_path"], example["last_path"]
    for path, which, color, width in zip(
        paths, ("First", "Last"), (ORANGE, BLUE), (4, 1.8), strict=True
    ):
        axes.plot(path[:, 1], -path[:, 0], color=color, linewidth=width, label=f"{which} path")
    axes.plot(paths[0][0, 1], -paths[0][0, 0], "o", color="black", markersize=8, label="Start")
    first, last = (len(path) - 1 for path in paths)
    axes.set(title=f"{first} steps at first, {last} at last", xlabel="x", ylabel="y")
    axes.set_aspect(1, "datalim")
    axes.spines[["top", "right"]].set_visible(False)


def _units(axes: Axes, example: Arrays) -> None:
    """The state's values about their means, in order of their peaks."""
    values = example["states"] - example["states"].mean(0)
    scaled = values / np.abs(values).max(0).clip(1e-12)
    axes.imshow(
        scaled.T[np.argsort(values.argmax(0))], "RdBu_r", aspect="auto", interpolation="none"
    )
    axes.set(title="Units over one period", xlabel="Step", yticks=[])


def _actions(axes: Axes, example: Arrays) -> None:
    axes.plot(example["actions"], drawstyle="steps-mid", linewidth=1.2)
    axes.set(title="Actions over one period", xlabel="Step")
    axes.spines[["top", "right"]].set_visible(False)


def _loop(axes: Axes, example: Arrays) -> None:
    loop = example["loop"][:, :2]
    axes.plot(*example["approach"][:, :2].T, color=GREY, linewidth=0.6, label="First episodes")
    axes.plot(*closed(loop).T, "o-", color=BLUE, markersize=4, linewidth=1.8, label="Cycle")
    axes.plot(*loop[0], "o", color="black", markersize=8)
    axes.set(title=f"Hidden state: period {len(loop)}", xlabel="PC 1", ylabel="PC 2")
    axes.spines[["top", "right"]].set_visible(False)
