"""Mirrors a run that has parts, such as a search's stages and candidates, as nested MLflow runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rayexp.loading import dump, flatten
from rayexp.runs import Run
from rayexp.settings import Settings
from rayexp.tracking import Mirror, leaves

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as TrackedRun

_MAX_PARTS = 50_000  # the most that one of MLflow's searches returns
_MAX_TEXT = 2000  # MLflow refuses a longer tag or parameter at a few times this


@dataclass
class Part:
    """Of `values`, numbers become metrics and text becomes tags. Siblings' names differ."""

    name: str
    params: Mapping[str, Any] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    parts: Sequence["Part"] = ()
    curves: Mapping[str, Sequence[tuple[int, float]]] = field(default_factory=dict)
    failed: bool = False


class NestedMirror(Mirror):
    """Fill in `whole` as work finishes. A part that MLflow shows as ended is not copied again."""

    def __init__(
        self, run: Run, config: Settings, tags: Mapping[str, str], parent: Mirror | None = None
    ) -> None:
        super().__init__(run, parent)
        params = {key: value for key, value in flatten(dump(config)).items() if key != "workers"}
        self.whole, self._given_tags = Part(run.path.name, params), dict(tags)

    def _tags(self) -> dict[str, str]:
        return self._given_tags

    def _copy_numbers(self, client: "MlflowClient", tracked: "TrackedRun") -> None:
        _copy(client, tracked, self.whole)


def _copy(client: "MlflowClient", tracked: "TrackedRun", part: Part) -> None:
    from mlflow.entities import Metric, Param, RunTag

    run_id, experiment, now = (
        tracked.info.run_id,
        tracked.info.experiment_id,
        time.time_ns() // 10**6,
    )
    logged, values = tracked.data, dict(leaves(part.values))
    curves = {key: [(0, value)] for key, value in values.items() if isinstance(value, int | float)}
    client.log_batch(
        run_id,
        [
            Metric(key, value, now, step)
            for key, curve in {**curves, **part.curves}.items()
            for step, value in curve
            if key not in logged.metrics
        ],
        [Param(k, str(v)[:_MAX_TEXT]) for k, v in part.params.items() if k not in logged.params],
        [RunTag(key, value[:_MAX_TEXT]) for key, value in values.items() if isinstance(value, str)],
    )
    query = f"tags.mlflow.parentRunId = '{run_id}'"
    children = client.search_runs([experiment], query, max_results=_MAX_PARTS) if part.parts else []
    known = {child.data.tags.get("rayexp.part"): child for child in children}
    for inner in part.parts:
        tags = {"mlflow.parentRunId": run_id, "rayexp.part": inner.name}
        child = known.get(inner.name) or client.create_run(experiment, now, tags, inner.name)
        if child.info.status == "RUNNING":
            _copy(client, child, inner)
            client.set_terminated(child.info.run_id, "FAILED" if inner.failed else "FINISHED")
