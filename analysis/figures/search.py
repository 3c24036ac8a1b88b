"""The scores in a staged search."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from rayexp.analysis.figures.style import BLUE, panels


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
