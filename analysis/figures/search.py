"""The scores in a staged search, and in a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rayexp.analysis.figures.style import BLUE, GREY, panels


def stage_scores(stages: Mapping[str, Sequence[float | None]]) -> Figure:
    """Each stage's scores, best first. A rejected candidate's is None."""
    figure, axes = panels(1, max(len(stages), 1), 2.6, squeeze=False)
    for panel, (name, scores) in zip(axes[0], stages.items(), strict=False):
        passed = [score for score in scores if score is not None]
        panel.plot(np.arange(len(passed)) + 1, passed, ".", color=BLUE, markersize=4)
        panel.set_title(f"{name}: {len(passed):,} of {len(scores):,} passed", fontsize=9)
        panel.set_xlabel("Rank")
        panel.ticklabel_format(useOffset=False)
        panel.locator_params("x", integer=True, nbins=4)
    axes[0, 0].set_ylabel("Score")
    return figure


def scores_by_setting(
    rows: Sequence[Mapping[str, Any]], keys: Sequence[str], metric: str
) -> Figure:
    """A panel for each key. A row has its `score`, `standard_error` and `status` too."""
    columns = min(len(keys), 3)
    lines = -(-len(keys) // columns)
    figure, axes = panels(lines, columns, 2.8 * lines, squeeze=False, sharey=True)
    for panel in axes.flat[len(keys) :]:
        panel.remove()
    for panel, key in zip(axes.flat, keys, strict=False):
        numeric = all(type(row[key]) in (int, float) for row in rows)
        for status, colour in ("stopped", GREY), ("finished", BLUE):
            own = [row for row in rows if row["status"] == status]
            places = [row[key] if numeric else str(row[key]) for row in own]
            errors = [row["standard_error"] or 0 for row in own]
            if own:
                panel.errorbar(places, [row["score"] for row in own], errors, fmt="o", c=colour)
        if numeric and 0 < 10 * min(row[key] for row in rows) < max(row[key] for row in rows):
            panel.set_xscale("log")
        panel.set_xlabel(key)
        panel.margins(x=0.1)
    for panel in axes[:, 0]:
        panel.set_ylabel(metric)
    return figure
