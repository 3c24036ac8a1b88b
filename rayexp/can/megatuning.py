"""`can megatune`: the search, its winner's file, and the verification runs."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rayexp.analysis.assessment import Assessment, Experiment, experiment
from rayexp.analysis.figures.search import stage_scores
from rayexp.can.best_file import best_content
from rayexp.can.config import CanConfig
from rayexp.can.report import write_report
from rayexp.can.threads import side_by_side
from rayexp.can.training import Saved, save_snapshot, tracked
from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.simulation import compile_kernels
from rayexp.nesting import NestedMirror, Part
from rayexp.runs import Run
from rayexp.searching import search_into, stage_summary
from rayexp.tuning.megatuner import finalists, stages
from rayexp.tuning.staged import Candidate, Ranking

log = logging.getLogger(__name__)

CURRICULA = {"countingOn": True, "countingOff": False}
_PUBLISHED_MEASURES = {"accuracy": "training_accuracy", "sustain": "trace_sustain"}


@dataclass(frozen=True)
class Probed:
    """A finalist, trained anew on each of `seeds` fresh seeds. Its accuracies are their means."""

    changes: Candidate
    score: float | None
    seeds: int
    attractors: int
    accuracy: float | None
    held_accuracy: float | None
    count_accuracy: float | None


@dataclass(frozen=True)
class Megatuned(Saved):
    """`winner` is the settings that the search changed. `train` accepts `best_file`."""

    best_file: Path | str
    winner: Candidate
    score: float | None
    stages: dict[str, dict[str, Any]]
    probe: list[Probed]
    verification: dict[str, Assessment]


def megatune_into(
    run: Run, mirror: NestedMirror, config: CanConfig, snapshot: Network | None
) -> Megatuned:
    compile_kernels()  # once, for the workers to find in the cache
    search = config.search
    rankings = search_into(run, mirror, stages(config, snapshot), config.workers, search.tracked)
    if config.published and not rankings["guardrail"].kept:
        log.warning("The guardrail failed. In the published protocol that rejects nothing.")
    leaders = finalists(config, rankings)
    stage, changes, best = leaders[0]
    winner, name = config.plain.changed(changes), f"megatune_best_{config.network.topology}.json"

    metrics, measures = best.metrics, _PUBLISHED_MEASURES if config.published else {}
    scores = {key: metrics[measures.get(key, key)] for key in ("accuracy", "sustain", "collapse")}
    trials = search.window_trials if stage == "windows" else search.controller_trials
    evaluated = metrics.get("answered", trials)
    run.write(name, best_content(winner, scores | {"score": best.score}, trials, evaluated))

    def verify(curriculum: str) -> tuple[str, Experiment]:
        settings = winner.changed({"training.counting": CURRICULA[curriculum]})
        return curriculum, experiment(settings, snapshot)

    finished = dict(side_by_side(verify, CURRICULA, config.workers))
    verified = {curriculum: finished[curriculum].assessment for curriculum in CURRICULA}
    save_snapshot(run, finished["countingOn"].snapshot, winner)
    result = Megatuned(
        run.locate(),
        run.locate(name),
        changes,
        best.score,
        {name: stage_summary(ranking) for name, ranking in rankings.items()},
        [_probed(changes, entry.score, rankings["probe"]) for _, changes, entry in leaders],
        verified,
    )
    saved = asdict(result)
    del saved["run_dir"], saved["best_file"]
    run.write("results/megatune.json", saved)
    searched = {name: rankings[name] for name in rankings if len(rankings[name].scored) > 1}
    write_report(
        run,
        {curriculum: finished[curriculum].arrays() for curriculum in CURRICULA},
        {"stages": stage_scores({n: [e.score for e in r.scored] for n, r in searched.items()})},
        settings=winner,
        assessments=verified,
        search=result,
    )

    checks = [Part(name, changes, tracked(found)) for name, found in verified.items()]
    mirror.whole.parts = [*mirror.whole.parts, Part("verification", parts=checks)]
    mirror.whole.values = {"score": best.score, "winner": changes, "probe": vars(result.probe[0])}
    return result


def _probed(changes: Candidate, score: float | None, probe: Ranking) -> Probed:
    own = [entry.metrics for entry in probe.kept if changes.items() <= entry.candidate.items()]
    names = "accuracy", "held_accuracy", "count_accuracy"
    means = [fmean(found[name] for found in own) if own else None for name in names]
    attractors = sum(found["verdict"] == "attractor" for found in own)
    return Probed(changes, score, len(own), attractors, *means)
