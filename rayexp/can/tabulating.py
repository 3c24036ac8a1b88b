"""`can table`: every controller and curriculum over several seeds, beside the paper's Table 1."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from statistics import fmean, stdev
from typing import get_args

import numpy as np

from rayexp.analysis.assessment import Assessment, experiment
from rayexp.analysis.persistence import Outcome
from rayexp.can.config import CanConfig
from rayexp.can.megatuning import CURRICULA
from rayexp.can.report import write_report
from rayexp.can.threads import side_by_side
from rayexp.can.training import Saved
from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.nesting import NestedMirror, Part
from rayexp.progress import progress
from rayexp.runs import Run

LOCKED_OUT = 0.9  # the share of the last phase without learning, from which a run counts as that

# Table 1 of the paper, as (countingOn, countingOff).
_PAPER = {
    ("ring", "standard", 40): (1.0, 1.0),
    ("snake", "standard", 40): (1.0, 0.945),
    ("ring", "standard", 120): (1.0, 1.0),
    ("snake", "standard", 120): (0.88, 0.84),
    ("ring", "bg", 40): (1.0, 1.0),
    ("snake", "bg", 40): (0.96, 0.28),
    ("ring", "bg", 120): (1.0, 0.365),
    ("snake", "bg", 120): (0.88, 0.72),
}


@dataclass(frozen=True)
class Cell:
    """Means over `seeds`, and `_sd` their standard deviation. `locked_out` counts seeds."""

    topology: str
    controller: str
    curriculum: str
    horizon: int
    seeds: int
    paper: float | None
    training_accuracy: float | None
    training_accuracy_sd: float | None
    accuracy: float
    accuracy_sd: float | None
    held_accuracy: float
    control_accuracy: float
    verdict: str
    verdicts: dict[str, int]
    locked_out: int


@dataclass(frozen=True)
class Table(Saved):
    cells: list[Cell]


def table_into(
    run: Run,
    mirror: NestedMirror,
    config: CanConfig,
    cases: Sequence[CanConfig],
    snapshot: Network | None,
) -> Table:
    cells = [
        case.plain.changed({"controller.kind": kind, "training.counting": counting})
        for kind, case, counting in product(("standard", "bg"), cases, CURRICULA.values())
    ]
    seeds = [(config.seed + step) % 2**63 for step in range(config.table.seeds)]
    files = {job: "results/cells/{}-{}".format(*job) for job in product(range(len(cells)), seeds)}
    drawn = {place: _label(cell) for place, cell in enumerate(cells) if cell.training.counting}

    def work(job: tuple[int, int]) -> tuple[str, Assessment, dict[str, np.ndarray] | None]:
        place, seed = job
        done = experiment(cells[place].changed({"seed": seed}), snapshot)
        shown = place in drawn and seed == seeds[0]
        return files[job], done.assessment, done.arrays() if shown else None

    left = [job for job, name in files.items() if not run.has(f"{name}.json")]
    with progress("table", "runs") as show:
        finished = side_by_side(work, left, config.workers)
        for done, (name, assessment, arrays) in enumerate(finished, len(files) - len(left) + 1):
            if arrays:
                with run.writing(f"{name}.npz") as path:
                    np.savez_compressed(path, allow_pickle=False, **arrays)
            run.write(f"{name}.json", asdict(assessment))
            show(done / len(files), done, "")

    found = {job: Assessment(**run.read(f"{name}.json")) for job, name in files.items()}
    rows = [_cell(cell, [found[place, s] for s in seeds]) for place, cell in enumerate(cells)]
    run.write("results/table.json", {"cells": [asdict(row) for row in rows]})
    keys = "topology", "controller", "curriculum", "horizon"
    named = [{key: getattr(row, key) for key in keys} for row in rows]
    each = [named[place] | {"seed": seed} | vars(one) for (place, seed), one in found.items()]
    flat = [
        {key: value for key, value in row.items() if not isinstance(value, dict)} for row in each
    ]
    run.write_table("results/runs.csv", flat)
    write_report(
        run,
        {drawn[place]: dict(np.load(run.file(f"{files[place, seeds[0]]}.npz"))) for place in drawn},
        settings=config,
        cells=rows,
        standard=[label for place, label in drawn.items() if place < len(cells) // 2],
    )
    mirror.whole.parts = [
        Part(f"{_label(cell)}, {row.curriculum}", params, vars(row))
        for cell, row, params in zip(cells, rows, named, strict=True)
    ]
    return Table(run.locate(), rows)


def _label(cell: AttractorSettings) -> str:
    controller = "BG" if cell.controller.kind == "bg" else "Standard"
    return f"{cell.network.topology}, {controller}, t = {cell.transition.gate_steps}"


def _cell(settings: AttractorSettings, runs: Sequence[Assessment]) -> Cell:
    key = settings.network.topology, settings.controller.kind, settings.transition.gate_steps
    counting, verdicts = settings.training.counting, Counter(one.verdict for one in runs)
    trained = [one.training_accuracy for one in runs if one.training_accuracy is not None]
    return Cell(
        topology=key[0],
        controller=key[1],
        curriculum="countingOn" if counting else "countingOff",
        horizon=key[2],
        seeds=len(runs),
        paper=_PAPER[key][not counting] if settings.published and key in _PAPER else None,
        training_accuracy=fmean(trained) if trained else None,
        training_accuracy_sd=_spread(trained),
        accuracy=fmean(one.accuracy for one in runs),
        accuracy_sd=_spread([one.accuracy for one in runs]),
        held_accuracy=fmean(one.held_accuracy for one in runs),
        control_accuracy=fmean(one.control_accuracy for one in runs),
        # The commonest, and in a tie the weaker claim.
        verdict=max(reversed(get_args(Outcome)), key=lambda name: verdicts[name]),
        verdicts=dict(verdicts.most_common()),
        locked_out=sum(one.unlearned_share >= LOCKED_OUT for one in runs),
    )


def _spread(values: Sequence[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None
