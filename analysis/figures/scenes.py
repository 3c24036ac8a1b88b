"""Three-dimensional figures that a reader can turn, in plotly's JSON form."""

from typing import Any

import numpy as np
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from rayexp.analysis.figures.alignment import COLORINGS, SIDES
from rayexp.analysis.figures.cycles import examples
from rayexp.analysis.figures.dynamics import example_orbits, orbit_color
from rayexp.analysis.figures.style import BLUE, GREY, Arrays, closed

Scene = dict[str, Any]

_COMPONENTS = {f"{axis}axis": {"title": {"text": f"PC {k}"}} for k, axis in enumerate("xyz", 1)}
_CAMERA = {"camera": {"eye": {"x": 1.5, "y": 1.5, "z": 1.2}}}
_FRAME = {"height": 460, "margin": {"l": 0, "r": 0, "t": 40, "b": 0}}
_WHEEL = [[0, "#e2d9e2"], [0.25, "#6276ba"], [0.5, "#2f1436"], [0.75, "#b25652"], [1, "#e2d9e2"]]


def loops(arrays: Arrays) -> Scene:
    drawn, traces = examples(arrays), []
    for k, example in enumerate(drawn):
        approach = _line(example["approach"], "First episodes", GREY, 1.5, "lines")
        cycle = _line(closed(example["loop"]), "Cycle", BLUE, 5, "lines+markers")
        traces += [trace | {"visible": not k} for trace in (approach, cycle)]
    shown = np.eye(len(drawn), dtype=bool).repeat(2, 1).tolist()
    choices = {f"Level {k + 1}": [{"visible": visible}] for k, visible in enumerate(shown)}
    menus = [_menu(choices, 0)]
    return {
        "data": traces,
        "layout": _FRAME | {"scene": _COMPONENTS | _CAMERA, "updatemenus": menus},
    }


def orbits(arrays: Arrays) -> Scene:
    traces = [
        _line(orbit["loop"], label, to_hex(orbit_color(float(orbit["wrong"]))), 4, "lines+markers")
        for network in ("trained", "untrained")
        for orbit, label in example_orbits(arrays, network)
    ]
    return {"data": traces, "layout": _FRAME | {"scene": _COMPONENTS | _CAMERA}}


def manifolds(arrays: Arrays) -> Scene:
    """Both manifolds, with buttons for the modes and the colouring."""

    def points(first: int) -> dict[str, Any]:
        columns = enumerate("xyz", first)
        return {axis: [_short(arrays[side][:, k]) for side in SIDES] for k, axis in columns}

    modes = {f"Modes {k + 1}-{k + 3}": [points(k)] for k in (0, 3, 6)}
    scales = {"distance": "Viridis", "angle": _WHEEL}
    colors = {
        name.capitalize(): [
            {"marker.color": [_short(arrays[name])], "marker.colorscale": [scales[name]]}
        ]
        for name in COLORINGS
    }
    layout: dict[str, Any] = _FRAME | {"updatemenus": [_menu(modes, 0), _menu(colors, 0.6)]}
    layout |= {"showlegend": False, "annotations": []}
    traces, marker = [], {"size": 1.7, "color": _short(arrays["distance"]), "colorscale": "Viridis"}
    for k, (side, title) in enumerate(SIDES.items()):
        scene, left = f"scene{k + 1 if k else ''}", k / 2
        trace = {"scene": scene, "hoverinfo": "skip", "marker": marker | {"showscale": bool(k)}}
        traces.append(_line(arrays[side], title, BLUE, 0, "markers") | trace)
        unnamed = {axis: {"title": {"text": ""}} for axis in _COMPONENTS}
        layout[scene] = {"domain": {"x": [left, left + 0.5]}, "aspectmode": "cube"}
        layout[scene] |= unnamed | _CAMERA
        place = {"x": left + 0.25, "y": 0.97, "xref": "paper", "yref": "paper", "xanchor": "center"}
        layout["annotations"].append(place | {"text": title, "showarrow": False})
    return {"data": traces, "layout": layout}


def _line(points: NDArray[Any], name: str, color: str, width: float, mode: str) -> dict[str, Any]:
    columns = np.pad(points[:, :3], ((0, 0), (0, max(3 - points.shape[1], 0)))).T
    style = {"line": {"color": color, "width": width}, "marker": {"size": 3, "color": color}}
    coordinates = dict(zip("xyz", map(_short, columns), strict=True))
    return {"type": "scatter3d", "mode": mode, "name": name, **style, **coordinates}


def _menu(choices: dict[str, list[Any]], left: float) -> dict[str, Any]:
    buttons = [{"label": k, "method": "restyle", "args": args} for k, args in choices.items()]
    place = {"x": left, "xanchor": "left", "y": 1, "yanchor": "bottom"}
    return {"type": "buttons", "direction": "right", "buttons": buttons, **place}


def _short(values: NDArray[Any]) -> list[float]:
    return [float(f"{value:.4g}") for value in values.tolist()]
