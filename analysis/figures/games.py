"""Loops beside the levels that they belong to: galleries, and an animation."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from rayexp.analysis.figures.style import BLUE, GREY, ORANGE, Arrays, closed

_COLUMNS, _SIDE, _MOST_FRAMES, _MILLISECONDS = 3, 256, 120, 100


def gallery(names: Sequence[str], rows: Sequence[Sequence[Arrays | None]]) -> Figure:
    """The limit-cycle paper's Figures 11 and 12, or with `kicked` examples, its Figure 14."""
    figure = Figure(figsize=(10.5, 2.0 * len(rows) + 0.1), layout="constrained")
    parts = figure.subfigures(len(rows), squeeze=False)[:, 0]
    for name, row, part in zip(names, rows, parts, strict=True):
        part.suptitle(name, x=0.005, ha="left", fontweight="bold", fontsize=10, parse_math=False)
        axes = part.subplots(1, 2 * _COLUMNS)
        for panel in axes:
            panel.axis("off")
        for example, picture, plane in zip(row, axes[::2], axes[1::2], strict=False):
            if example is None:
                picture.text(1, 0.5, "No cycle", ha="center", color=GREY)
                continue
            draw_level(picture, example)
            picture.set_title(f"Level {example['level']}", fontsize=8)
            for trace in example.get("kicked", ()):
                plane.plot(*trace[:, :2].T, color=ORANGE, linewidth=0.5, alpha=0.6)
            _loop(plane, example)
            outcome = "solved" if example["solves"] else "not solved"
            plane.set_title(f"Period {len(example['loop'])}, {outcome}", fontsize=8)
    return figure


def draw_level(axes: Axes, example: Arrays) -> None:
    """A game's first frame, a maze with the last episode's path, or else the actions."""
    if "frames" in example:
        axes.imshow(example["frames"][0], interpolation="nearest")
    elif "walls" not in example:
        axes.plot(example["actions"], drawstyle="steps-mid", linewidth=1)
    else:
        axes.imshow(example["walls"], cmap="Greys", vmin=-0.1, vmax=1.4)
        axes.plot(*example["last_path"].T[::-1], color=BLUE)
        axes.plot(*example["goal"][::-1], "*", color="gold", mec="black", markersize=10)
    axes.set(xticks=[], yticks=[])


def animation(example: Arrays) -> bytes:
    """A GIF of one period: the game, and a dot that goes round the hidden state's loop."""
    figure = Figure(figsize=(1.5 * _SIDE / 100, _SIDE / 100), dpi=100, layout="constrained")
    axes, canvas = figure.subplots(), FigureCanvasAgg(figure)
    _loop(axes, example)
    axes.set(xlabel="PC 1", ylabel="PC 2", xticks=[], yticks=[])
    canvas.draw()
    plot = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    places, stride = axes.transData.transform(example["loop"][:, :2]), _stride(example)
    pictures = []
    for frame, (x, y) in zip(example["frames"][::stride], places[::stride], strict=True):
        picture = Image.new("RGB", (_SIDE + plot.width, _SIDE))
        picture.paste(Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.NEAREST))
        picture.paste(plot, (_SIDE, 0))
        ImageDraw.Draw(picture).circle((_SIDE + x, _SIDE - y), 6, ORANGE)
        pictures.append(picture)
    file, duration = BytesIO(), _MILLISECONDS * stride
    pictures[0].save(
        file, "GIF", save_all=True, append_images=pictures[1:], duration=duration, loop=0
    )
    return file.getvalue()


def _stride(example: Arrays) -> int:
    return -(-len(example["loop"]) // _MOST_FRAMES)


def _loop(axes: Axes, example: Arrays) -> None:
    loop = example["loop"][:, :2]
    axes.plot(*closed(loop).T, ".-", color=BLUE, markersize=3, linewidth=1.2)
    axes.plot(*loop[0], "o", color="black", markersize=5)
