"""Saves what the studies found into a run folder, and reads it back."""

import csv
from dataclasses import asdict, fields
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
from pydantic import TypeAdapter

from rayexp.config import EvaluateConfig
from rayexp.errors import InputError
from rayexp.runs import Run
from rayexp.studies.cycles import CycleStudy
from rayexp.studies.evaluation import Evaluation, Returns
from rayexp.studies.subject import Arrays, Study, Subject

Kind = TypeVar("Kind", bound=Study)

_ALWAYS = "seed", "device", "env", "split", "untrained_scale"
_FINDING = "levels", "orbits", "cycles.max_period"
_DEPENDS_ON = {
    "cycles": ("levels", "cycles"),
    "harvest": (*_FINDING[1:], "alignment.cycles"),
    "alignment": (*_FINDING[1:], "alignment"),
    "injection": (*_FINDING, "alignment", "injection"),
    "emergence": (*_FINDING, "alignment", "emergence"),
}


def settings_of(name: str, subject: Subject) -> dict[str, Any]:
    """The settings that decide an analysis's result."""
    wanted: dict[str, Any] = {}
    for key in *_ALWAYS, *_DEPENDS_ON.get(name, (*_FINDING, name)):
        section, _, leaf = key.partition(".")
        wanted[section] = {leaf} if leaf else True
    return subject.config.in_effect(include=wanted)


def summary(result: Evaluation | Returns | Study) -> dict[str, Any]:
    """A result's fields as JSON values, without those that have an entry for each level."""
    shown = {field.name for field in fields(result) if field.repr}
    values = TypeAdapter(type(result)).dump_python(result, mode="json", include=shown)
    return dict(sorted(values.items(), key=lambda item: item[0] == "verdicts"))


def save_evaluation(run: Run, config: EvaluateConfig, scores: Evaluation | Returns) -> None:
    _save_summary(run, "evaluation", config.in_effect(exclude={"workers"}), scores)


def save_study(run: Run, name: str, settings: dict[str, Any], study: Study) -> None:
    # The summary goes last, and vouches for the other files.
    (run.path / f"results/{name}.json").unlink(missing_ok=True)
    if isinstance(study, CycleStudy):
        rows = [{"level": level, **asdict(cycle)} for level, cycle in study.by_level.items()]
        run.write_table("results/cycles.csv", rows)
    with run.writing(_arrays_file(name)) as path:
        np.savez_compressed(path, allow_pickle=False, **study.arrays)
    _save_summary(run, name, settings, study)


def load_study(run: Run, name: str, settings: dict[str, Any], kind: type[Kind]) -> Kind | None:
    """The saved study, if it was made with these settings from the last checkpoint."""
    saved = run.result(name)
    if not saved or saved["settings"] != settings:
        return None
    values = saved["result"] | {"arrays": load_arrays(run, name)}
    if kind is CycleStudy:
        with (run.path / "results/cycles.csv").open(newline="") as file:
            rows = [{key: cell or None for key, cell in r.items()} for r in csv.DictReader(file)]
        values["by_level"] = {row.pop("level"): row for row in rows}
    return TypeAdapter(kind).validate_python(values)


def load_arrays(run: Run, name: str) -> Arrays:
    file = run.path / _arrays_file(name)
    try:
        with np.load(file) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"Can't read {file}: {error}. Analyse with --only {name}.") from None


def _arrays_file(name: str) -> str:
    return f"results/{'cycle_examples' if name == 'cycles' else name}.npz"


def _save_summary(
    run: Run, name: str, settings: dict[str, Any], result: Evaluation | Returns | Study
) -> None:
    saved = {"iteration": run.iterations, "settings": settings, "result": summary(result)}
    run.write(f"results/{name}.json", saved)
