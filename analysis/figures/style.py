"""The colours and frames that the figures share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#999999"


def panels(rows: int, columns: int, height: float = 3.4, **sharing: Any) -> tuple[Figure, Any]:
    """A page-wide figure and its axes, squeezed."""
    figure = Figure(figsize=(10.5, height), layout="constrained")
    axes = figure.subplots(rows, columns, **sharing)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def unit_circle(axes: Axes) -> None:
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    axes.plot(circle.real, circle.imag, color="black", linewidth=1)
    axes.set(xlabel="Real part", ylabel="Imaginary part", aspect=1)


def closed(loop: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([loop, loop[:1]])
