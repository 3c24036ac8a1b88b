"""The `emergence` analysis: validated cycles and their alignment, over a run's checkpoints."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from rayexp.analysis.alignment import Side, Split
from rayexp.analysis.verdicts import Claim, Estimate, mean_of
from rayexp.checkpoints import load_checkpoint
from rayexp.policies import RunPolicy
from rayexp.runs import Row
from rayexp.studies.alignment import ALIGNS, UNTRAINED, Spectrum
from rayexp.studies.harvest import Harvest, harvest_tile
from rayexp.studies.subject import Study, Subject

_LEARNED = Claim("Cycles emerge in training", "Share of levels with a validated cycle")
_CENTROIDS = "centroid", "untrained_centroid"
# With more components, the few paths of an early checkpoint would read as a lack of alignment.
_COMPONENTS, _MIN_PATHS = (32, 16), 100


@dataclass(frozen=True)
class Point:
    """One checkpoint. The two alignments are mean held-out correlations, or None with few paths."""

    iteration: int
    steps: int
    validated: Estimate
    paths: int
    alignment: Estimate | None = None
    untrained_alignment: Estimate | None = None
    aligns: bool = False


@dataclass(frozen=True)
class EmergenceStudy(Study):
    """From `cycles_from`, most levels have a cycle. From `alignment_from`, it clears its control.

    Both are iterations, or None if the last checkpoint doesn't qualify.
    """

    levels: int
    cycles_from: int | None
    alignment_from: int | None
    points: list[Point]


def study_emergence(subject: Subject) -> EmergenceStudy:
    policy, config = cast(RunPolicy, subject.policy), subject.config
    count, last = config.emergence.count(config), int(policy.curve[-1]["iteration"])
    earlier = [path for path in policy.run.checkpoints if int(path.name) < last]
    chosen = spread_out(earlier, last, config.emergence.checkpoints - 1)
    policies = [*(load_checkpoint(policy.run, path) for path in chosen), policy]
    points = [_point(Subject(each, config), each.curve[-1], count) for each in policies]

    verdict = _LEARNED.untested(count)
    if len(points) > 1:
        first = {f"iteration {points[0].iteration}": points[0].validated}
        verdict = _LEARNED.judge(points[-1].validated, first, count)
    arrays = {"steps": np.array([point.steps for point in points])}
    for name in "validated", "alignment", "untrained_alignment":
        estimates = [getattr(point, name) or Estimate.exact(np.nan) for point in points]
        arrays[name] = np.array([[e.value, e.low, e.high] for e in estimates])
    return EmergenceStudy(
        levels=count,
        cycles_from=_onset(points, [point.validated.low > 0.5 for point in points]),
        alignment_from=_onset(points, [point.aligns for point in points]),
        points=points,
        verdicts=[verdict],
        arrays=arrays,
    )


def spread_out(checkpoints: list[Path], last: int, count: int) -> list[Path]:
    """The first, and others evenly spaced on a log scale from `last / 128`, up to `count`."""
    targets = [0, *np.geomspace(max(last, 1) / 128, max(last, 1), count)[:-1]]
    left, chosen = list(checkpoints), []
    for target in targets[: len(left)]:
        chosen.append(min(left, key=lambda path: abs(np.log1p(int(path.name)) - np.log1p(target))))
        left.remove(chosen[-1])
    return sorted(chosen, key=lambda path: int(path.name))


def _point(subject: Subject, row: Row, count: int) -> Point:
    settings, iteration = subject.config.alignment, int(row["iteration"])
    tiles = subject.tiles(f"Iteration {iteration}", count, partial(harvest_tile, subject))
    cycles = Harvest.of(subject, tiles, count, count, *_CENTROIDS)
    validated = mean_of(np.arange(count) < len(cycles.group))
    counted = iteration, int(row["steps"]), validated, len(cycles.paths)
    if len(cycles.paths) < _MIN_PATHS:
        return Point(*counted)
    split = Split.of(cycles.group, subject.random())
    fields = cycles.fields(settings.radius, settings.norm)
    neural, behavioral = np.minimum(settings.components, _COMPONENTS).tolist()
    behavior, modes = Side.of(fields, split, behavioral), min(settings.modes, behavioral)
    sides = (Side.of(cycles.vectors[name], split, neural) for name in _CENTROIDS)
    trained, control = (Spectrum(side, behavior, split, modes) for side in sides)
    verdict = ALIGNS.judge(trained.mean, {UNTRAINED: control.mean}, trained.held.groups)
    return Point(*counted, trained.mean, control.mean, verdict.outcome == "holds")


def _onset(points: list[Point], flags: list[bool]) -> int | None:
    """The first iteration from which every flag is set."""
    return next((p.iteration for k, p in enumerate(points) if all(flags[k:])), None)
