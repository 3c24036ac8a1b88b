"""The `alignment` analysis: does the geometry of the cycles mirror that of the paths?"""

from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis.alignment import HeldOut, Side, Split, in_sample
from rayexp.analysis.canonical import Matrix
from rayexp.analysis.fields import Field
from rayexp.analysis.pseudo import pseudo_centroids
from rayexp.analysis.similarity import distances, similarity
from rayexp.analysis.verdicts import MIN_SAMPLES, Claim, Estimate, Verdict, resampled
from rayexp.progress import progress
from rayexp.studies.harvest import GRID, Harvest, harvest
from rayexp.studies.shard_files import ShardFiles
from rayexp.studies.subject import Arrays, Study, Subject, summarized
from rayexp.study_config import AlignmentSettings

MIN_PATHS = 4 * MIN_SAMPLES  # a quarter are held out
RADIUS_SCALES, NORMS = (0.5, 0.75, 1.0, 1.5), (1, 2, 3)
UNTRAINED = "untrained network"
_PSEUDO, _PERMUTED = "pseudo-manifold", "permutation"
_STRONG = 0.7  # the paper's bar for a mode
_DRAWN_POINTS, _DRAWN_MODES, _DRAWN_PATHS, _DRAWN_FIELDS = 5000, 9, 200, 4

ALIGNS = Claim("Cycles align with behaviour", "Mean held-out correlation", unit="paths")
_DEEP = Claim(f"Every mode is above {_STRONG}", "Lowest held-out correlation", unit="paths")
_ROBUST = Claim(
    "The alignment survives other field settings",
    "Mean held-out correlation, where its lead is least",
    unit="paths",
)
_ISOMETRIC = Claim(
    "Distances between cycles follow those between paths", "RSA correlation", unit="paths"
)


@dataclass(frozen=True)
class AlignmentStudy(Study):
    """Lists have an entry for each mode. With too few `paths`, they are empty, the rest None."""

    levels: int
    cycles: int
    validated: float
    paths: int
    median_closure_error: float | None
    largest_closure_error: float | None
    rank: int | None = None
    held_out: list[float] = field(default_factory=list)
    in_sample: list[float] = field(default_factory=list)
    p_values: list[float] = field(default_factory=list)
    untrained: list[float] = field(default_factory=list)
    pseudo: list[float] = field(default_factory=list)
    permutation: list[float] = field(default_factory=list)
    mean_held_out: float | None = None
    strong_modes: int | None = None
    rsa: float | None = None
    untrained_rsa: float | None = None
    pseudo_rsa: float | None = None


class Spectrum:
    """Held-out correlations and their resamples. A mode past the rank counts as 0."""

    def __init__(self, neural: Side, behavior: Side, split: Split, modes: int) -> None:
        self.held = held = HeldOut(neural, behavior, split, modes)
        self.found = held.correlations()
        self.values = _filled(self.found, modes)
        self.draws = _filled(resampled(held.correlations, held.groups), modes)
        self.mean = Estimate.of(self.values.mean(), self.draws.mean(1))
        self.lowest = Estimate.of(self.values.min(), self.draws.min(1))


def study_alignment(subject: Subject, files: ShardFiles) -> AlignmentStudy:
    cycles = harvest(subject, files, "centroid", "untrained_centroid")
    head, choices = subject.policy.head, subject.policy.action_count
    weight, bias = (part[:choices].double().numpy(force=True) for part in (head.weight, head.bias))
    return align_cycles(cycles, weight, bias, subject.config.alignment, subject.random())


def align_cycles(
    cycles: Harvest,
    weight: Matrix,
    bias: Matrix,
    settings: AlignmentSettings,
    random: np.random.Generator,
) -> AlignmentStudy:
    """`weight` and `bias` are the readout through which the pseudo-manifold decodes."""
    counts: dict[str, Any] = {
        "levels": cycles.tried,
        "cycles": len(cycles.group),
        "validated": len(cycles.group) / cycles.tried,
        "paths": len(cycles.paths),
        "median_closure_error": summarized(np.median, cycles.closure_error),
        "largest_closure_error": summarized(np.max, cycles.closure_error),
    }
    if len(cycles.paths) < MIN_PATHS:
        claims = ALIGNS, _DEEP, _ROBUST, _ISOMETRIC
        untested = [claim.untested(len(cycles.paths)) for claim in claims]
        return AlignmentStudy(**counts, verdicts=untested, arrays={})

    split, modes = Split.of(cycles.group, random), settings.modes
    neural: Arrays = {
        "trained": cycles.vectors["centroid"],
        UNTRAINED: cycles.vectors["untrained_centroid"],
        _PSEUDO: pseudo_centroids(cycles.action_counts, cycles.periods, weight, bias, random),
    }
    sides = {
        name: Side.of(data, split, settings.neural_components, name == "trained")
        for name, data in neural.items()
    }
    fields = cycles.fields(settings.radius, settings.norm)
    behavior = Side.of(fields, split, settings.behavior_components, True)
    spectra = {name: Spectrum(side, behavior, split, modes) for name, side in sides.items()}
    trained = spectra.pop("trained")
    null, p_values = trained.held.permuted(random)
    null, paths = _filled(null, modes), trained.held.groups
    mean_controls = {name: spectrum.mean for name, spectrum in spectra.items()}
    mean_controls[_PERMUTED] = Estimate.of(null.mean(), null.mean(1))
    lowest_controls = {name: spectrum.lowest for name, spectrum in spectra.items()}
    lowest_controls["the paper's bar"] = Estimate.exact(_STRONG)

    arrays = {
        "held_out": trained.values,
        "interval": np.percentile(trained.draws, [2.5, 97.5], axis=0),
        "in_sample": _filled(in_sample(sides["trained"], behavior)[:modes], modes),
        "untrained": spectra[UNTRAINED].values,
        "pseudo": spectra[_PSEUDO].values,
        "permutation": np.percentile(null, 97.5, axis=0),
    }
    lists: dict[str, Any] = {
        name: values[: len(p_values)].tolist() for name, values in arrays.items()
    }
    del lists["interval"]
    arrays |= _manifolds(cycles, fields, split, trained.held)
    isometric, rsa, drawn = _similarity(cycles, neural, fields, settings.rsa_samples, random)
    del fields, behavior, neural
    robust, sweep = _sweep(settings, cycles, sides, split)
    return AlignmentStudy(
        **counts,
        **lists,
        rank=trained.held.rank,
        p_values=p_values.tolist(),
        mean_held_out=trained.mean.value,
        strong_modes=int(np.sum(trained.values > _STRONG)),
        rsa=rsa["trained"],
        untrained_rsa=rsa[UNTRAINED],
        pseudo_rsa=rsa[_PSEUDO],
        verdicts=[
            ALIGNS.judge(trained.mean, mean_controls, paths),
            _DEEP.judge(trained.lowest, lowest_controls, paths),
            robust,
            isometric,
        ],
        arrays=arrays | drawn | sweep,
    )


def _sweep(
    settings: AlignmentSettings, cycles: Harvest, sides: dict[str, Side], split: Split
) -> tuple[Verdict, Arrays]:
    """Appendix L, with the untrained control at each setting."""
    grid, pairs = list(product(RADIUS_SCALES, NORMS)), []
    with progress("Field sweep", "settings") as show:
        for scale, norm in grid:
            fields = cycles.fields(scale * settings.radius, norm)
            behavior = Side.of(fields, split, settings.behavior_components)
            del fields
            names = "trained", UNTRAINED
            pairs.append([Spectrum(sides[n], behavior, split, settings.modes) for n in names])
            show(len(pairs) / len(grid), len(pairs), "")
    trained, control = min(pairs, key=lambda pair: pair[0].mean.low - pair[1].mean.high)
    values = np.array([[spectrum.values for spectrum in pair] for pair in pairs])
    values = values.reshape(len(RADIUS_SCALES), len(NORMS), 2, -1)
    return _ROBUST.judge(trained.mean, {UNTRAINED: control.mean}, trained.held.groups), {
        "sweep": values[:, :, 0],
        "untrained_sweep": values[:, :, 1],
        "sweep_radii": settings.radius * np.array(RADIUS_SCALES),
        "sweep_norms": np.array(NORMS),
    }


def _similarity(
    cycles: Harvest,
    neural: dict[str, NDArray[Any]],
    fields: Field,
    samples: int,
    random: np.random.Generator,
) -> tuple[Verdict, dict[str, float], Arrays]:
    """On one cycle from each of `samples` distinct paths."""
    rows = random.permutation(np.unique(cycles.group, return_index=True)[1])[:samples]
    between_paths, estimates = distances(fields[rows]), {}
    order = np.argsort(_angles(cycles.displacement[rows[:_DRAWN_PATHS]]), kind="stable")
    drawn = {"rsa/behavior": between_paths[np.ix_(order, order)].astype("f")}
    for name, data in neural.items():
        pair = distances(data[rows]), between_paths
        draws = resampled(partial(similarity, *pair), len(rows))
        estimates[name] = Estimate.of(similarity(*pair), draws)
        drawn[f"rsa/{name.split()[0]}"] = pair[0][np.ix_(order, order)].astype("f")
    values = {name: estimate.value for name, estimate in estimates.items()}
    return _ISOMETRIC.judge(estimates.pop("trained"), estimates, len(rows)), values, drawn


def _manifolds(cycles: Harvest, fields: Field, split: Split, held: HeldOut) -> Arrays:
    """The held-out cycles' variates, and the fields of a few that point different ways."""
    rows = split.test[:_DRAWN_POINTS]
    angle, distance = _angles(cycles.displacement[rows]), np.hypot(*cycles.displacement[rows].T)
    middles = (np.arange(_DRAWN_FIELDS) + 0.5) / _DRAWN_FIELDS
    examples = np.argsort(angle, kind="stable")[(middles * len(rows)).astype(int)]
    return {
        "neural": _filled(held.neural[:_DRAWN_POINTS, :_DRAWN_MODES], _DRAWN_MODES).astype("f"),
        "behavior": _filled(held.behavior[:_DRAWN_POINTS, :_DRAWN_MODES], _DRAWN_MODES).astype("f"),
        "angle": angle,
        "distance": distance,
        "examples": examples,
        "example_fields": fields[rows[examples]].reshape(-1, GRID, GRID),
    }


def _angles(displacement: NDArray[Any]) -> Matrix:
    """In degrees, anticlockwise from the right."""
    return np.degrees(np.arctan2(-displacement[:, 0], displacement[:, 1]))


def _filled(values: Matrix, modes: int) -> Matrix:
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, modes - values.shape[-1])])
