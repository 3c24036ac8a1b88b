"""What a finished sweep gives back: its tables, its report and its best run."""

from dataclasses import dataclass, field
from statistics import stdev
from typing import Any

from pandas import DataFrame

from rayexp.analysis.figures.search import scores_by_setting
from rayexp.can.training import Saved
from rayexp.errors import SearchError
from rayexp.pages import write_page
from rayexp.runs import Run
from rayexp.sweeps.config import SweepConfig
from rayexp.sweeps.manager import member_name
from rayexp.tuning.sweep import ASHA_RUNGS, Sweep


@dataclass(frozen=True)
class Swept(Saved):
    """`table` has a row for each point, best first. `best` is the best point's best run."""

    metric: str
    best: Run
    best_settings: dict[str, Any]
    best_score: float
    table: DataFrame = field(repr=False, compare=False)


def conclude(run: Run, config: SweepConfig, sweep: Sweep, metric: str) -> Swept:
    rows = [_row(run, config, sweep, number) for number in sweep.ranking()]
    run.write_table("results/table.csv", rows)
    if (first := rows[0])["status"] != "finished" or first["score"] is None:
        errors = [row["error"] for row in rows if row["error"]]
        cause = f"{len(errors)} failed, such as with {errors[0]}" if errors else "Train for longer."
        raise SearchError(f"No point of the sweep has a {metric}. {cause}")
    scored = [row for row in rows if row["score"] is not None]
    figures = {"scores": scores_by_setting(scored, list(config.space) or ["point"], metric)}
    write_page(run, "sweep.html", figures, config=config, metric=metric, rows=rows)
    settings, best = {key: first[key] for key in config.space}, Run.open(first["run"])
    return Swept(run.locate(), metric, best, settings, first["score"], DataFrame(rows))


def _row(run: Run, config: SweepConfig, sweep: Sweep, number: int) -> dict[str, Any]:
    point = sweep.points[number]
    score = None if point.status == "failed" else point.mean()
    scores = {
        repeat: found for repeat, found in sorted(point.rungs[-1].items()) if found is not None
    }
    best = max(scores, key=lambda repeat: sweep.sign * scores[repeat], default=0)
    member = member_name(number, best)
    repeated = score is not None and config.seeds > 1
    return {
        "point": number,
        **point.values,
        "score": score,
        "standard_error": stdev(scores.values()) / config.seeds**0.5 if repeated else None,
        "status": point.status,
        "trained": {"stopped": ASHA_RUNGS[len(point.rungs) - 1], "finished": 1.0}.get(point.status),
        "run": str(folder) if (folder := Run.at(run.locate(member))).exists else None,
        "error": point.error,
    }
