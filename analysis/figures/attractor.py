"""The spiking network's figures, with a panel for each labelled network."""

from collections.abc import Iterator, Mapping
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from rayexp.analysis.figures.style import BLUE, GREEN, GREY, ORANGE, Arrays, panels
from rayexp.custom_models.kernels.lessons import RECENT
from rayexp.custom_models.kernels.spikes import GROUP

Networks = Mapping[str, Arrays]

_DRAWN_NEURONS, _EDGES_EACH, _CURVE_POINTS = 200, 6, 200


def wiring(networks: Networks) -> Figure:
    """The paper's Figure 1: a force-directed graph of the strongest weights, and the matrices."""
    figure, axes = panels(len(networks), 3, 2.9 * len(networks), squeeze=False)
    for (graph, *images), (label, arrays) in zip(axes, networks.items(), strict=True):
        _graph(graph, arrays)
        graph.set_title(label)
        for panel, name in zip(images, ("W_attr", "W_next"), strict=True):
            limit = np.quantile(np.abs(arrays[name]), 0.998) or 1
            image = panel.imshow(arrays[name], cmap="RdBu_r", vmin=-limit, vmax=limit)
            figure.colorbar(image, shrink=0.8)
            panel.set(title=name, xlabel="From neuron", ylabel="To neuron")
    return figure


def _graph(panel: Any, arrays: Arrays) -> None:
    neurons = len(arrays["W_attr"])
    shown = np.arange(0, neurons, -(-neurons // _DRAWN_NEURONS))
    graph = nx.empty_graph(len(shown))
    for name in "W_attr", "W_next":
        weights = arrays[name][np.ix_(shown, shown)].copy()
        np.fill_diagonal(weights, 0)
        strongest = np.argsort(-weights)[:, :_EDGES_EACH]
        graph.add_edges_from(
            (to, source)
            for to, row in enumerate(strongest)
            for source in row
            if weights[to, source] > 0
        )
    places = nx.spring_layout(graph, pos=nx.spectral_layout(graph), seed=0)
    points = np.array([places[node] for node in graph])
    edges = [points[[a, b]] for a, b in graph.edges]
    panel.add_collection(LineCollection(edges, color=GREY, linewidth=0.3, alpha=0.5))
    symbols = shown // GROUP
    panel.scatter(*points.T, c=symbols, cmap="viridis", s=10, zorder=2)
    for symbol in range(0, neurons // GROUP, -(-neurons // GROUP // 16)):
        box = {"boxstyle": "circle,pad=0.15", "color": "white", "alpha": 0.8}
        centre = np.median(points[symbols == symbol], 0)
        panel.text(*centre, str(symbol), ha="center", va="center", fontsize=8, bbox=box)
    panel.set_aspect("equal", "datalim")
    panel.set_axis_off()


def traces(networks: Networks) -> Figure:
    """The paper's Figure 2, as true cosines, and on into the free run."""
    figure, each = _grid(networks, 4, 2.7, sharey=True)
    for panel, arrays in each:
        steps = np.arange(arrays["fired"].shape[1])
        panel.axvspan(
            0, arrays["gate_steps"], color=GREY, alpha=0.2, linewidth=0, label="Gate open"
        )
        panel.plot(arrays["window"], [1.04] * 2, color="black", linewidth=3, label="Scored")
        for name, label, colour in (
            ("to_start", "To start", ORANGE),
            ("to_target", "To target", BLUE),
        ):
            panel.plot(steps, arrays[name].mean(0), color=colour, label=label)
            spread = np.quantile(arrays[name], [0.1, 0.9], axis=0)
            panel.fill_between(steps, *spread, color=colour, alpha=0.2, linewidth=0)
        # Over three steps, since neurons that fire together are refractory together.
        fired = np.convolve(arrays["fired"].mean(0), np.ones(3) / 3, "valid")
        panel.plot(
            steps[2:], fired / (fired.max() or 1), color=GREEN, linewidth=1, label="Spikes ÷ peak"
        )
        panel.set_ylim(-0.03, 1.08)
    figure.legend(
        *panel.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    figure.supxlabel("Steps since the gate opened", fontsize=10)
    figure.supylabel("Cosine to prototype", fontsize=10)
    return figure


def confusion(networks: Networks) -> Figure:
    """The paper's Figure 3 with frozen weights, and the same after the free run."""
    kinds = {"confusion": "scored", "held_confusion": "after the free run"}
    wide = len(networks) > 2
    order = [(label, name) for label in networks for name in kinds]
    if wide:
        order = [(label, name) for name in kinds for label in networks]
    tables = {f"{label}\n{kinds[name]}": {"counts": networks[label][name]} for label, name in order}
    figure, each = _grid(tables, 4, 2.9 if len(tables) > 2 else 4.2)
    for panel, arrays in each:
        shares = arrays["counts"] / arrays["counts"].sum(1, keepdims=True)
        symbols = len(shares)
        panel.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        ticks = list(range(0, symbols - symbols // 12, -(-symbols // 12)))
        panel.set_xticks([*ticks, symbols], [*map(str, ticks), "∅"])
        panel.set_yticks(ticks)
        for row, column in np.argwhere(shares >= 0.005) if symbols <= 12 else ():
            share = shares[row, column]
            colour = "white" if share > 0.5 else "black"
            panel.text(
                column, row, f"{share * 100:.0f}", ha="center", va="center", size=6, c=colour
            )
    figure.supxlabel("Answer (∅ is silence)", fontsize=10)
    figure.supylabel("Target", fontsize=10)
    return figure


def rasters(networks: Networks) -> Figure:
    figure, each = _grid(networks, 1, 2.8 if len(networks) == 1 else 2.0)
    for panel, arrays in each:
        steps, neurons = arrays["raster"].shape
        for opening in arrays["openings"]:
            gate = opening, opening + arrays["gate_steps"]
            panel.axvspan(*gate, facecolor=GREY, alpha=0.25, edgecolor="black", linewidth=0.5)
        when, which = np.nonzero(arrays["raster"])
        panel.plot(when, (which + 0.5) / GROUP - 0.5, "s", color=BLUE, markersize=0.9, mew=0)
        panel.set(xlim=(0, steps), ylim=(-0.5, neurons / GROUP - 0.5), ylabel="Preferred symbol")
        panel.locator_params("y", integer=True)
    figure.supxlabel("Step", fontsize=10)
    return figure


def learning(networks: Networks) -> Figure:
    figure, each = _grid(networks, 4, 2.6, sharey=True)
    for panel, arrays in each:
        done = 0
        for name in (name for name in arrays if name.startswith("scores/")):
            counts, means = running_mean(arrays[name])
            panel.plot(done + np.array(counts), means, label=name.removeprefix("scores/"))
            done += counts[-1]
        panel.set_ylim(-0.03, 1.03)
        panel.legend(frameon=False, fontsize=8, loc="lower right")
    figure.supxlabel("Showings, counts and transitions, by phase", fontsize=10)
    figure.supylabel("Training accuracy", fontsize=10)
    return figure


def running_mean(scores: NDArray[Any]) -> tuple[list[int], list[float]]:
    """The stop rule's mean, after up to 200 evenly spaced numbers of scores."""
    counts = np.unique(np.linspace(0, len(scores), _CURVE_POINTS + 1)[1:].round().clip(1)).astype(
        int
    )
    return counts.tolist(), [float(scores[max(n - RECENT, 0) : n].mean()) for n in counts]


def _grid(
    networks: Networks, columns: int, height: float, **sharing: Any
) -> tuple[Figure, Iterator[tuple[Any, Arrays]]]:
    rows = -(-len(networks) // columns)
    figure, axes = panels(
        rows, min(columns, len(networks)), height * rows, squeeze=False, **sharing
    )
    for panel, label in zip(axes.flat, networks, strict=True):
        panel.set_title(label, fontsize=10)
    return figure, zip(axes.flat, networks.values(), strict=True)
