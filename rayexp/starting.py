"""Decides which run folder a command writes, and with what settings."""

import os
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from rayexp.errors import InputError
from rayexp.loading import Config, dump, flatten, read_yaml, resolve
from rayexp.runs import RUNS, TRAIN, Run, check_free, newest_run

Location = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None


@dataclass(frozen=True)
class Command(Generic[Config]):
    """A command that starts or resumes a run. `kind` is what follows `rayexp` in the shell."""

    kind: str
    settings: type[Config]
    load: Callable[[str, Mapping[str, Any]], Config]
    presets: Collection[str]
    may_change: tuple[str, ...]

    def plan(
        self, source: Location, overrides: Overrides, out: Location | None, resume: bool
    ) -> tuple[Config, Run | None]:
        """The checked config, and the run to resume if there is one. Nothing is written."""
        path = Path(source).expanduser()
        # A run folder that happens to have a preset's name doesn't hide the preset from a new run.
        fresh_preset = not resume and os.fspath(source) in self.presets
        if (path / "run.json").is_file() and not fresh_preset:
            if not resume or out is not None:
                raise InputError(
                    f"{path} is a run folder. Add --resume, without --out, to go on with it; "
                    f"or {self.kind} its config.yaml to repeat it."
                )
            run = Run.open(path)
            config = self._stored(run, overrides)
        else:
            config = self.load(os.fspath(source), overrides or {})
            if not resume:
                if out is not None:
                    check_free(out)
                return config, None
            if out is not None and not (Path(out).expanduser() / "run.json").is_file():
                raise InputError(f"{out} holds no run to resume. Leave out --resume to start one.")
            found = newest_run(self._name(source)) if out is None else Run.open(out)
            if not found:
                raise InputError(
                    f"{RUNS.resolve()} has no run of {path.stem} to resume. "
                    "Name its folder with --out."
                )
            run = found

        if run.bundled or "copy_of" in run.read("run.json"):
            raise InputError(f"{run.path} has no optimiser state to resume. Train its config.yaml.")
        before, after = flatten(dump(self._stored(run))), flatten(dump(config))
        for key, value in before.items():
            if key not in self.may_change and after.get(key) != value:
                raise InputError(
                    f"{run.path} was trained with {key}={value}, not {after.get(key)}. A resumed "
                    f"run may change only {', '.join(self.may_change)}. To use its own settings: "
                    f"{self.resuming(run)}"
                )
        return config, run

    def create(
        self,
        source: Location,
        overrides: Overrides,
        out: Location | None,
        config: Config,
        **notes: Any,
    ) -> Run:
        typed = [f"{key}={value}" for key, value in flatten(overrides or {}).items()]
        command = shlex.join(["rayexp", *self.kind.split(), os.fspath(source), *typed])
        return Run.create(out, self._name(source), config, kind=self.kind, command=command, **notes)

    def resuming(self, run: Run) -> str:
        return f"rayexp {self.kind} {shlex.quote(str(run.path))} --resume"

    def _name(self, source: Location) -> str:
        verb = self.kind.split()[-1]
        return Path(source).stem if verb == TRAIN else f"{verb}-{Path(source).stem}"

    def _stored(self, run: Run, overrides: Overrides = None) -> Config:
        run.check_kind(self.kind)
        return resolve(self.settings, read_yaml(run.path / "config.yaml"), overrides or {})
