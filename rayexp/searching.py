"""Runs a staged search into a run folder, from which it resumes, and into MLflow."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rayexp.errors import InputError
from rayexp.nesting import NestedMirror, Part
from rayexp.progress import progress
from rayexp.runs import Run
from rayexp.tuning.staged import Journal, Ranking, Scored, Search, Stage
from rayexp.workers import Request

log = logging.getLogger(__name__)
_RESULTS = TypeAdapter(list[Scored])


def search_into(
    run: Run, mirror: NestedMirror, stages: Sequence[Stage], workers: int | None, tracked: int
) -> dict[str, Ranking]:
    """Each stage's best `tracked` candidates, and as many that raised, become MLflow runs."""
    with ExitStack() as bars:
        search = Search(stages, _RunJournal(run, mirror, tracked, bars))
        if workers == 0 or search.finished:
            return search.run_here()
        from rayexp.cluster import placed
        from rayexp.tuning.on_tune import run_on_tune

        with placed(Request(workers)) as granted:
            return run_on_tune(search, granted.count)


def stage_summary(ranking: Ranking) -> dict[str, Any]:
    scores = [entry.score for entry in ranking.scored if entry.score is not None]
    return {
        "candidates": len(ranking.scored),
        "rejected": sum(entry.rejected is not None for entry in ranking.scored),
        "errors": sum(entry.error is not None for entry in ranking.scored),
        "kept": len(ranking.kept),
        "best_score": max(scores, default=None),
        "seconds": ranking.seconds,
        "worker_seconds": sum(entry.seconds for entry in ranking.scored),
    }


class _RunJournal(Journal):
    def __init__(self, run: Run, mirror: NestedMirror, tracked: int, bars: ExitStack) -> None:
        self._run, self._mirror, self._tracked, self._bars = run, mirror, tracked, bars
        self._show: Callable[[float, float, str], None] | None = None

    def recall(self, stage: str) -> list[Scored]:
        found = []
        for name in self._run.glob(f"results/batches/{stage}/*.json"):
            try:
                found += _RESULTS.validate_json(self._run.file(name).read_bytes())
            except ValidationError:
                path = self._run.locate(name)
                raise InputError(f"{path} is damaged. Delete it to repeat its work.") from None
        return found

    def scored(self, stage: str, results: list[Scored], done: int, total: int) -> None:
        with self._run.writing(f"results/batches/{stage}/{results[0].index:06d}.json") as path:
            path.write_bytes(_RESULTS.dump_json(results))
        self._show = self._show or self._bars.enter_context(progress(stage, "candidates"))
        if done < total:
            self._show(done / total, done, "")

    def ranked(self, stage: str, ranking: Ranking) -> None:
        self._bars.close()
        self._show, summary = None, stage_summary(ranking)
        log.info("%s: kept %d of %d candidates", stage, summary["kept"], summary["candidates"])
        raised = [entry for entry in ranking.scored if entry.error]
        if raised:
            log.warning("%s: %d raised an error, such as %s", stage, len(raised), raised[0].error)
        rows = [{"candidate": e.index, **e.candidate, **_values(e)} for e in ranking.scored]
        self._run.write_table(f"results/stage_{stage}.csv", rows)

        shown = [entry for entry in ranking.scored if not entry.error][: self._tracked]
        parts = [
            Part(
                f"{stage}-{entry.index}", entry.candidate, _values(entry), failed=bool(entry.error)
            )
            for entry in shown + raised[: self._tracked]
        ]
        whole = self._mirror.whole
        whole.parts = [*whole.parts, Part(stage, {}, summary, parts)]
        self._mirror.sync(wait=False)


def _values(entry: Scored) -> dict[str, Any]:
    return {"score": entry.score, **entry.metrics, "rejected": entry.rejected, "error": entry.error}
