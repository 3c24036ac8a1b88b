"""Decides which run folder a training command writes, and with what settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayexp.config import TrainConfig
from rayexp.errors import InputError
from rayexp.loading import dump, flatten, presets, resolve, train_config
from rayexp.runs import RUNS, Run, check_free, newest_run

_MAY_CHANGE = "stop.iterations", "stop.minutes", "workers", "device", "checkpoint_every"


def plan(
    source: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    resume: bool,
) -> tuple[TrainConfig, Run | None]:
    """The checked config, and the run to resume if there is one. Nothing is written."""
    path = Path(source).expanduser()
    # A run folder that happens to have a preset's name doesn't hide the preset from a new run.
    fresh_preset = not resume and os.fspath(source) in presets()
    if (path / "run.json").is_file() and not fresh_preset:
        if not resume or out is not None:
            raise InputError(
                f"{path} is a run folder. Add --resume, without --out, to go on with it; "
                "or train its config.yaml to repeat it."
            )
        run = Run.open(path)
        config = resolve(TrainConfig, dump(run.config), overrides)
    else:
        config = train_config(os.fspath(source), overrides)
        if not resume:
            if out is not None:
                check_free(out)
            return config, None
        if out is not None and not (Path(out).expanduser() / "run.json").is_file():
            raise InputError(f"{out} holds no run to resume. Leave out --resume to start one.")
        found = newest_run(path.stem) if out is None else Run.open(out)
        if not found:
            raise InputError(
                f"{RUNS.resolve()} has no run of {path.stem} to resume. Name its folder with --out."
            )
        run = found

    if run.bundled or "copy_of" in run.read("run.json"):
        raise InputError(f"{run.path} has no optimiser state to resume. Train its config.yaml.")
    before, after = flatten(dump(run.config)), flatten(dump(config))
    for key, value in before.items():
        if key not in _MAY_CHANGE and after.get(key) != value:
            raise InputError(
                f"{run.path} was trained with {key}={value}, not {after.get(key)}. A resumed run "
                f"may change only {', '.join(_MAY_CHANGE)}. To use its own settings: "
                f"rayexp train {run.path} --resume"
            )
    return config, run
