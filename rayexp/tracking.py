"""Mirrors run folders into MLflow, and serves its UI."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from sqlalchemy import URL, make_url

from rayexp.config import TrainConfig
from rayexp.errors import InputError
from rayexp.loading import dump, flatten
from rayexp.runs import Run, runs_folder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as TrackedRun

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
PATIENCE_SECONDS = 30  # how long a finished run waits for a server that is down
_OUTPUTS = (
    *("config.yaml", "run.json", "curve.json", "report.html", "results/*", "figures/*"),
    *("megatune_best_*.json", "phaseA_state_*.json.gz"),
)

log = logging.getLogger(__name__)
_BACKGROUND, _COPYING = ThreadPoolExecutor(1), threading.Lock()


def local_store() -> Path:
    """The folder of the default store."""
    root = runs_folder()
    return Path("runs").resolve() if root.store else root.path


def tracking_uri() -> str:
    local = URL.create("sqlite", database=str(local_store() / "mlflow.db"))
    return os.environ.get("MLFLOW_TRACKING_URI") or str(local)


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def database_file(uri: str) -> Path | None:
    name = uri.startswith("sqlite:") and make_url(uri).database
    return Path(name).resolve() if name else None


class Mirror:
    """Copies whatever a run folder has and MLflow lacks, so a failed copy is made up later.

    `behind` says whether the last copy failed. `tags` may be added to.
    """

    def __init__(self, run: Run, parent: "Mirror | None" = None) -> None:
        self._run, self._parent, self._uri = run, parent, tracking_uri()
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rayexp"
        named = os.environ.get("MLFLOW_TRACKING_URI")
        self._artifacts = None if named else (local_store() / "mlartifacts").as_uri()
        self.behind, self.tags = False, {"run_dir": str(run)}
        self.status: str | None = None
        self._due = False
        self._copied: dict[str, int] = {}  # each output's time of change
        _set_defaults()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show the run as running, and then as finished, killed or failed."""
        status = "FAILED"
        try:
            self.sync()
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self.finish(status)

    def sync(self, status: str | None = "RUNNING", *, wait: bool = True) -> None:
        """Catch up, here or on a thread. With no `status`, the run keeps the one that it has."""
        self.status, self._due = status, True
        if wait:
            self.catch_up()
        else:
            _BACKGROUND.submit(self.catch_up)

    def finish(self, status: str | None) -> None:
        """The last `sync`, which waits a little for a server that is down."""
        patient = is_server(self._uri) and status != "KILLED"
        deadline = time.monotonic() + PATIENCE_SECONDS * patient
        self.sync(status)
        while self.behind and time.monotonic() < deadline:
            time.sleep(1)
            self.sync(status)
        if self.behind:
            log.warning("MLflow is still behind. To catch up, repeat the command with --resume.")

    def catch_up(self) -> None:
        """Do what `sync` has left to its thread."""
        with _COPYING:
            if not self._due:
                return
            self._due, status = False, self.status
            try:
                self._copy(status)
            except Exception as error:
                # MLflow's messages can quote the URI, and so a password.
                if not (self.behind or self._parent):
                    log.warning(
                        "MLflow is behind (%s). The run folder is whole, and what is missing is "
                        "copied when MLflow answers. Check MLFLOW_TRACKING_URI.",
                        type(error).__name__,
                    )
                self.behind = True
            else:
                self.behind = False

    def _copy(self, status: str | None) -> None:
        from mlflow.entities import RunTag

        client, tracked = self._find()
        run_id = tracked.info.run_id
        self._copy_numbers(client, tracked)
        if tags := [RunTag(*tag) for tag in dict(self.tags).items() - tracked.data.tags.items()]:
            client.log_batch(run_id, tags=tags)
        self._copy_files(client, run_id)
        if status == "RUNNING":
            client.update_run(run_id, status)
            return
        known = "rayexp.iterations" in tracked.data.tags
        if (final := status or (None if known else "FINISHED")) not in (None, tracked.info.status):
            client.set_terminated(run_id, final)

    def _find(self) -> tuple["MlflowClient", "TrackedRun"]:
        from mlflow import MlflowClient

        # Processes that race to create the database corrupt each other's migrations.
        database, name = database_file(self._uri), self._experiment
        with FileLock(f"{database}.lock") if database else nullcontext():
            client = MlflowClient(self._uri)
            known = client.get_experiment_by_name(name)
            number = (
                known.experiment_id if known else client.create_experiment(name, self._artifacts)
            )
        identity = f"{int(self._run.read('run.json')['id'], 16):032x}"
        if found := client.search_runs([number], f"tags.`rayexp.id` = '{identity}'"):
            return client, found[0]
        tags = {"rayexp.id": identity, **self._tags()}
        if self._parent:
            tags["mlflow.parentRunId"] = self._parent._find()[1].info.run_id
        return client, client.create_run(number, tags=tags, run_name=self._run.path.name)

    def _tags(self) -> dict[str, str]:
        return policy_tags(self._run.config)

    def _copy_numbers(self, client: "MlflowClient", tracked: "TrackedRun") -> None:
        from mlflow.entities import Metric, Param, RunTag

        run, curve, now = self._run, self._run.curve, int(time.time() * 1000)
        copied = int(tracked.data.tags.get("rayexp.iterations", -1))
        # With its own time, a point that is sent twice is stored once.
        points = [
            (key, value, tracked.info.start_time + round(1000 * row["seconds"]), row["steps"])
            for row in curve
            for key, value in row.items()
            if row["iteration"] > copied
        ]
        for name in (Path(file).stem for file in run.glob("results/*.json")):
            saved = (run.result(name) or {}).get("result", {})
            for key, value in leaves({name: saved}):
                if isinstance(value, int | float) and tracked.data.metrics.get(key) != value:
                    points.append((key, value, now, curve[-1]["steps"]))
        # A parameter can't change, so what a resumed run changes is shown as a tag.
        settings, logged = flatten(dump(run.config)), tracked.data.params
        params = [Param(key, str(value)) for key, value in settings.items() if key not in logged]
        tags = [
            RunTag(f"resumed.{key}", str(value))
            for key, value in settings.items()
            if logged.get(key, str(value)) != str(value) or f"resumed.{key}" in tracked.data.tags
        ]
        metrics = [Metric(key, value, when, int(step)) for key, value, when, step in points]
        client.log_batch(tracked.info.run_id, metrics, params, tags)
        if curve:
            client.set_tag(tracked.info.run_id, "rayexp.iterations", curve[-1]["iteration"])

    def _copy_files(self, client: "MlflowClient", run_id: str) -> None:
        run = self._run
        if "checkpoints" not in self._copied:
            # The newest one there may have been cut short.
            there = sorted(entry.path for entry in client.list_artifacts(run_id, "checkpoints"))
            self._copied = dict.fromkeys(["checkpoints", *there[:-1]], 0)
        for checkpoint in run.checkpoints:
            if (name := f"checkpoints/{checkpoint.name}") not in self._copied:
                client.log_artifacts(run_id, str(run.file(name)), name)
                self._copied[name] = 0
        for name in outputs(run):
            if self._copied.get(name) != (changed := (file := run.file(name)).stat().st_mtime_ns):
                client.log_artifact(run_id, str(file), name.rpartition("/")[0] or None)
                self._copied[name] = changed


def outputs(run: Run) -> list[str]:
    """Its files, but for checkpoints and shards."""
    return [name for pattern in _OUTPUTS for name in run.glob(pattern) if run.has(name)]


def policy_tags(config: TrainConfig) -> dict[str, str]:
    task = {None: "maze", "maze": "procgen-maze"}.get(config.game, str(config.game))
    task = str(config.gym.id) if config.gym else task
    return {"task": task, "method": config.method, "core": str(config.model.core)}


def leaves(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def ui_command(port: int) -> list[str]:
    """MLflow's server for this folder's runs, on loopback. Its settings go in the environment."""
    uri = tracking_uri()
    if is_server(uri):
        raise InputError("MLFLOW_TRACKING_URI names a server: open that address in a browser.")
    if not os.environ.get("MLFLOW_TRACKING_URI") and not (local_store() / "mlflow.db").exists():
        raise InputError(f"{local_store()} has no runs. Run this where you ran rayexp train.")
    _set_defaults()
    os.environ["MLFLOW_BACKEND_STORE_URI"] = uri
    log.info("The MLflow UI is starting at http://127.0.0.1:%d. Ctrl-C stops it.", port)
    options = "--host", "127.0.0.1", "--port", str(port), "--workers", "1"
    return [sys.executable, "-P", "-m", "mlflow", "server", *options]


def _set_defaults() -> None:
    os.environ.update(_DEFAULTS | os.environ)
