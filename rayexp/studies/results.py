"""Saves what the studies found into a run folder."""

import csv
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from rayexp.analysis.closed_loop import LevelCycle
from rayexp.config import AnalyzeConfig, StudyConfig
from rayexp.policies import RunPolicy
from rayexp.runs import Run
from rayexp.studies.cycles import CycleStudy, examples
from rayexp.studies.evaluation import Evaluation


def summary(result: Evaluation | CycleStudy) -> dict[str, Any]:
    """A result's fields, without the ones that have an entry for each level."""
    return {field.name: getattr(result, field.name) for field in fields(result) if field.repr}


def save_result(run: Run, name: str, config: StudyConfig, result: Evaluation | CycleStudy) -> None:
    saved = {"iteration": run.iterations, "settings": _settings(config), "result": summary(result)}
    run.write(f"results/{name}.json", saved)


def save_cycles(run: Run, policy: RunPolicy, config: AnalyzeConfig, study: CycleStudy) -> None:
    drawn = examples(policy, config, study)
    # The summary goes last, and vouches for the other files.
    (run.path / "results/cycles.json").unlink(missing_ok=True)
    with run.writing("results/cycles.csv") as path, path.open("w", newline="") as file:
        table = csv.DictWriter(file, ["level", *(field.name for field in fields(LevelCycle))])
        table.writeheader()
        table.writerows({"level": level, **asdict(c)} for level, c in study.by_level.items())
    with run.writing("results/cycle_examples.npz") as path:
        arrays = {
            f"{i}/{name}": v for i, example in enumerate(drawn) for name, v in example.items()
        }
        np.savez(path, allow_pickle=False, **arrays)
    save_result(run, "cycles", config, study)


def load_cycles(run: Run, config: AnalyzeConfig) -> CycleStudy | None:
    """The saved study, if it was made with these settings from the last checkpoint."""
    saved = run.result("cycles")
    if not saved or saved["settings"] != _settings(config):
        return None
    with (run.path / "results/cycles.csv").open(newline="") as file:
        rows = [{key: value or None for key, value in row.items()} for row in csv.DictReader(file)]
    return TypeAdapter(CycleStudy).validate_python(
        saved["result"] | {"by_level": {row.pop("level"): row for row in rows}}
    )


def load_examples(run: Run) -> list[dict[str, Any]]:
    drawn: dict[str, dict[str, Any]] = {}
    with np.load(run.path / "results/cycle_examples.npz") as arrays:
        for key, values in arrays.items():
            index, name = key.split("/")
            drawn.setdefault(index, {})[name] = values
    return list(drawn.values())


def _settings(config: StudyConfig) -> dict[str, Any]:
    return config.model_dump(exclude={"workers"})
