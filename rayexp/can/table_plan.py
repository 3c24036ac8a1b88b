"""Decides which networks `can table` compares: the paper's four, or the one that was named."""

import os
from dataclasses import replace
from typing import Any

from rayexp.can.config import PAPER, PAPER_PRESETS, CanConfig, can_config
from rayexp.errors import InputError
from rayexp.loading import flatten
from rayexp.runs import Location, Run
from rayexp.starting import Command, Overrides


def plan_table(
    command: Command[CanConfig],
    source: Location,
    overrides: Overrides,
    out: Location | None,
    resume: bool,
) -> tuple[CanConfig, Run | None, list[CanConfig], dict[str, Any]]:
    """Adds the cases to `Command.plan`, and the notes from which a resumed run rebuilds them.

    For the paper's table, `config.yaml` is that of its last case, `snake-published`.
    """
    whole = os.fspath(source).lower() == PAPER

    def load(name: str, changes: Any) -> CanConfig:
        return can_config(PAPER_PRESETS[-1] if whole else name, changes)

    config, run = replace(command, load=load).plan(source, overrides, out, resume)
    typed = {key: str(value) for key, value in flatten(overrides or {}).items() if key != "workers"}
    changes = run.read("run.json").get("paper_changes") if run else typed if whole else None
    if changes is None:
        return config, run, [config], {}
    if run and whole and typed != changes:
        raise InputError(f"{run} began with other settings. Run: {command.resuming(run)}")
    if config.phase_a.snapshot:
        raise InputError("phase_a.snapshot is of one topology. Name its preset before it.")
    cases = [can_config(name, changes) for name in PAPER_PRESETS]
    return config, run, cases, {"paper_changes": changes}
