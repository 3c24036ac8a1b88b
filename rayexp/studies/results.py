"""Saves what the studies found into a run folder, and reads it back."""

import csv
from contextlib import ExitStack
from dataclasses import asdict, fields
from typing import Any
from zipfile import BadZipFile

import numpy as np
from pydantic import TypeAdapter

from rayexp.errors import InputError
from rayexp.runs import Run, as_json, write_csv
from rayexp.studies.cycles import CycleStudy
from rayexp.studies.evaluation import Evaluation, Returns
from rayexp.studies.subject import Arrays, Study, Subject
from rayexp.study_config import EvaluateConfig

_ALWAYS = "seed", "device", "env", "split", "untrained_scale"
_FINDING = "levels", "orbits", "cycles.max_period"
_DEPENDS_ON = {
    "cycles": ("levels", "cycles"),
    "harvest": (*_FINDING[1:], "alignment.cycles"),
    "alignment": (*_FINDING[1:], "alignment"),
    "injection": (*_FINDING, "alignment", "injection"),
    "emergence": (*_FINDING, "alignment", "emergence"),
    "fixed_points": ("fixed_points",),
    "spectrum": ("levels", "spectrum"),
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
    settings = config.in_effect(exclude={"workers", "gpus_per_worker"})
    run.write("results/evaluation.json", _record(run, settings, scores))


def save_study(run: Run, name: str, settings: dict[str, Any], study: Study) -> None:
    """The summary vouches for the other files, so it gives way only once all are ready."""
    with ExitStack() as files:
        path = files.enter_context(run.writing(f"results/{name}.json"))
        path.write_text(as_json(_record(run, settings, study)))
        if isinstance(study, CycleStudy):
            rows = [{"level": level, **asdict(cycle)} for level, cycle in study.by_level.items()]
            write_csv(files.enter_context(run.writing("results/cycles.csv")), rows)
        path = files.enter_context(run.writing(_arrays_file(name)))
        np.savez_compressed(path, allow_pickle=False, **study.arrays)
        run.remove(f"results/{name}.json")


def load_study[Kind: Study](
    run: Run, name: str, settings: dict[str, Any], kind: type[Kind]
) -> Kind | None:
    """The saved study, if it was made with these settings from the last checkpoint."""
    saved = run.result(name)
    if not saved or saved["settings"] != settings or "needs" in saved["result"]:
        return None
    values = saved["result"] | {"arrays": load_arrays(run, name)}
    if kind is CycleStudy:
        with run.file("results/cycles.csv").open(newline="") as file:
            rows = [{key: cell or None for key, cell in r.items()} for r in csv.DictReader(file)]
        values["by_level"] = {row.pop("level"): row for row in rows}
    return TypeAdapter(kind).validate_python(values)


def load_arrays(run: Run, name: str) -> Arrays:
    file = run.locate(_arrays_file(name))
    try:
        with np.load(run.file(_arrays_file(name))) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"Can't read {file}: {error}. Analyse with --only {name}.") from None


def _arrays_file(name: str) -> str:
    return f"results/{'cycle_examples' if name == 'cycles' else name}.npz"


def _record(
    run: Run, settings: dict[str, Any], result: Evaluation | Returns | Study
) -> dict[str, Any]:
    return {"iteration": run.iterations, "settings": settings, "result": summary(result)}
