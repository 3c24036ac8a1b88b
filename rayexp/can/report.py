"""The report of a `rayexp can` command."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from rayexp.analysis.figures import attractor
from rayexp.analysis.figures.style import Arrays
from rayexp.pages import write_page
from rayexp.runs import Run


def write_report(
    run: Run,
    networks: Mapping[str, Arrays],
    figures: Mapping[str, Figure] | None = None,
    standard: Sequence[str] = (),
    **context: Any,
) -> None:
    """Figure 2 shows all `networks`. The others show only the `standard` ones, if any are named."""
    chosen = {label: networks[label] for label in standard or networks}
    drawn = {
        "wiring": attractor.wiring(chosen),
        "traces": attractor.traces(networks),
        "confusion": attractor.confusion(chosen),
        "raster": attractor.rasters(chosen),
        "learning": attractor.learning(chosen),
    }
    context = {"assessments": None, "search": None, "cells": None} | context
    write_page(run, "can.html", drawn | dict(figures or {}), **context)
