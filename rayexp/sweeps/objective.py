"""What a sweep's `metric` names, and the analysis that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args, get_type_hints

from rayexp.analysis.assessment import Assessment
from rayexp.can.config import CanConfig
from rayexp.config import TrainConfig
from rayexp.errors import InputError, suggest
from rayexp.laboratory import STUDIES
from rayexp.studies.injection import CONDITIONS, Condition
from rayexp.study_config import AnalyzeConfig
from rayexp.subjects import study_config
from rayexp.sweeps.config import SweepConfig


@dataclass(frozen=True)
class Objective:
    """`metric` is its name in MLflow. `analysis` has the settings of the one that it is from."""

    metric: str
    analysis: AnalyzeConfig | None = None


def objective_of(sweep: SweepConfig, run: TrainConfig | CanConfig) -> Objective:
    """A policy is judged on validation levels, which keeps its test scores honest."""
    analysed: list[str] = []
    if isinstance(run, CanConfig):
        plain, prefix = list(_numbers(Assessment)), ""
    else:
        plain = ["final_spl", "first_spl", "solved"] if run.maze else ["mean_return", "solved"]
        prefix = "validation."
        analysed = [key for name, kind in STUDIES.items() for key in _numbers(kind, f"{name}.")]
        for name in CONDITIONS:
            analysed += _numbers(Condition, f"injection.conditions.{name}.")
    name = (sweep.metric or plain[0]).removeprefix(prefix)
    if name in plain:
        if sweep.analysis:
            raise InputError(f"analysis.* has no effect with metric={name}: remove those keys.")
        return Objective(prefix + name)
    if name.startswith("evaluation.") or sweep.analysis.get("split") == "test":
        raise InputError("A sweep chooses on validation levels, never on test levels.")
    if name not in analysed or isinstance(run, CanConfig):
        raise InputError(f"Unknown metric {name}. {suggest(name, [*plain, *analysed])}")
    settings = {"split": "validation", "device": run.device} | sweep.analysis | {"workers": 0}
    return Objective(name, study_config(AnalyzeConfig, run, None, settings))


def _numbers(kind: Any, prefix: str = "") -> Iterator[str]:
    hints = get_type_hints(kind)
    for name in (field.name for field in fields(kind)):
        if is_dataclass(hints[name]):
            yield from _numbers(hints[name], f"{prefix}{name}.")
        elif hints[name] in (int, float) or get_args(hints[name])[1:] == (type(None),):
            yield prefix + name
