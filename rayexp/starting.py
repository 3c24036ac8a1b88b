"""Decides whether a command may start, which run folder it writes, and with what settings."""

import logging
import os
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayexp.addresses import check_reachable
from rayexp.errors import InputError
from rayexp.loading import dump, flatten, read_yaml
from rayexp.runs import TRAIN, Location, Run, check_free, newest_run, runs_folder
from rayexp.settings import Settings
from rayexp.storage import is_uri
from rayexp.tracking import Mirror, database_file, is_server, tracking_uri
from rayexp.workers import Request, check_workers, has_cluster

Overrides = Mapping[str, Any] | None
STARTED = "Run folder: "  # logged once a command has passed its checks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command[Config: Settings]:
    """A command that starts or resumes a run. `kind` is what follows `rayexp` in the shell."""

    kind: str
    resolve: Callable[[Mapping[str, Any], Mapping[str, Any]], Config]
    load: Callable[[str, Mapping[str, Any]], Config]
    presets: Collection[str]
    may_change: tuple[str, ...]

    def plan(
        self, source: Location, overrides: Overrides, out: Location | None, resume: bool
    ) -> tuple[Config, Run | None]:
        """The checked config, and the run to resume if there is one. Nothing is written."""
        config, run = self._plan(source, overrides, out, resume)
        check_lasting(run or out)
        return config, run

    def _plan(
        self, source: Location, overrides: Overrides, out: Location | None, resume: bool
    ) -> tuple[Config, Run | None]:
        path = Run.at(source)
        # A run folder that happens to have a preset's name doesn't hide the preset from a new run.
        fresh_preset = not resume and os.fspath(source) in self.presets
        if (path.exists or is_uri(source)) and not fresh_preset:
            run = Run.open(path)
            if not resume or out is not None:
                raise InputError(
                    f"{path} is a run folder. Add --resume, without --out, to go on with it; "
                    f"or {self.kind} its config.yaml to repeat it."
                )
            config = self._stored(run, overrides)
        else:
            config = self.load(os.fspath(source), overrides or {})
            if not resume:
                if out is not None:
                    check_free(out)
                return config, None
            if out is not None and not Run.at(out).exists:
                raise InputError(f"{out} holds no run to resume. Leave out --resume to start one.")
            found = newest_run(self._name(source)) if out is None else Run.open(out)
            if not found:
                raise InputError(
                    f"{runs_folder()} has no run of {Path(source).stem} to resume. "
                    "Name its folder with --out."
                )
            run = found

        if run.bundled or "copy_of" in run.read("run.json"):
            raise InputError(f"{run} has no optimiser state to resume. Train its config.yaml.")
        before, after = flatten(dump(self._stored(run))), flatten(dump(config))
        for key in before | after:
            if key not in self.may_change and after.get(key) != (value := before.get(key)):
                raise InputError(
                    f"{run} was trained with {key}={value}, not {after.get(key)}. A resumed "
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

    @contextmanager
    def writing(self, run: Run, mirror: Mirror, config: Config) -> Iterator[None]:
        """Hold the run, and show it in MLflow as running."""
        with run.locked():
            run.write_config(config)
            log.info("%s%s", STARTED, run)
            try:
                with mirror.running():
                    yield
            except KeyboardInterrupt:
                log.warning("Stopped. To go on: %s", self.resuming(run))
                raise

    def resuming(self, run: Run) -> str:
        return f"rayexp {self.kind} {shlex.quote(str(run))} --resume"

    def _name(self, source: Location) -> str:
        verb = self.kind.split()[-1]
        return Path(source).stem if verb == TRAIN else f"{verb}-{Path(source).stem}"

    def _stored(self, run: Run, overrides: Overrides = None) -> Config:
        run.check_kind(self.kind)
        return self.resolve(read_yaml(run.file("config.yaml")), overrides or {})


def announce_report(run: Run) -> None:
    log.info("Report: %s", run.locate("report.html"))


def check_lasting(out: Location | None) -> None:
    """That a Ray job's run folder, by default a new one, and its metrics will outlive it."""
    check_kept(runs_folder() if out is None else out, "Set --out or RAYEXP_RUNS to a URI, or")
    if database := database_file(uri := tracking_uri()):
        check_kept(database, "Set MLFLOW_TRACKING_URI to a server, or RAYEXP_RUNS")
    if is_server(uri) and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        check_reachable("MLFLOW_TRACKING_URI", uri, "Name a server that the cluster can reach.")


def check_kept(target: Location, fix: str) -> None:
    """Ray runs a job in a copy of its folder, which it later deletes."""
    if not is_uri(target) and "runtime_resources" in (path := Run.at(target).path).parts:
        raise InputError(
            f"{path.name} would be written in the job's temporary folder, and lost. "
            f"{fix} to an absolute path on a disk that you share with the cluster."
        )


@contextmanager
def admitted(*requests: Request) -> Iterator[bool]:
    """Refuse workers that could never be had. Yields whether they are on the user's cluster."""
    wanted = [request for request in requests if request.count != 0]
    with ExitStack() as stack:
        for request in wanted:
            if has_cluster():
                from rayexp.cluster import placed

                stack.enter_context(placed(request))
            else:
                check_workers(request)
        yield bool(wanted) and has_cluster()
