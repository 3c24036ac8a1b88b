"""Mirrors run folders into MLflow, and serves its UI."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from filelock import FileLock
from sqlalchemy import URL, make_url

from rayexp.errors import InputError
from rayexp.loading import dump, flatten
from rayexp.runs import RUNS, Run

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
}
_OUTPUTS = (
    *("config.yaml", "run.json", "curve.json", "report.html", "results/*", "figures/*"),
    *("megatune_best_*.json", "phaseA_state_*.json.gz"),
)

log = logging.getLogger(__name__)


def tracking_uri() -> str:
    local = URL.create("sqlite", database=str(RUNS.resolve() / "mlflow.db"))
    return os.environ.get("MLFLOW_TRACKING_URI") or str(local)


class Mirror:
    """Copies whatever a run folder has and MLflow lacks, so a failed copy is made up later."""

    def __init__(self, run: Run) -> None:
        self._run, self._uri = run, tracking_uri()
        self._warned = False
        self._copied: dict[str, int] = {}  # each output's time of change
        _set_defaults()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show the run as running, and then as finished, killed or failed."""
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self.sync(status)

    def sync(self, status: str | None = "RUNNING") -> None:
        """Catch up. With no `status`, the run keeps the one that it has."""
        try:
            client, tracked = self._find()
            run_id = tracked.info.run_id
            self._copy_numbers(client, tracked)
            self._copy_files(client, run_id)
            if status == "RUNNING":
                client.update_run(run_id, status)
            elif status or "rayexp.iterations" not in tracked.data.tags:
                client.set_terminated(run_id, status or "FINISHED")
        except Exception as error:
            # MLflow's messages can quote the URI, and so a password.
            if not self._warned or status != "RUNNING":
                log.warning(
                    "MLflow is behind (%s). The run folder is whole. Check MLFLOW_TRACKING_URI; "
                    "the next checkpoint, resume or analysis copies what is missing.",
                    type(error).__name__,
                )
            self._warned = True

    def _find(self) -> tuple["MlflowClient", "TrackedRun"]:
        from mlflow import MlflowClient

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rayexp"
        artifacts = (
            None if os.environ.get("MLFLOW_TRACKING_URI") else RUNS.resolve() / "mlartifacts"
        )
        # Processes that race to create the database corrupt each other's migrations.
        database = self._uri.startswith("sqlite:") and make_url(self._uri).database
        with FileLock(f"{database}.lock") if database else nullcontext():
            client = MlflowClient(self._uri)
            known = client.get_experiment_by_name(name)
            location = artifacts.as_uri() if artifacts else None
            experiment = known.experiment_id if known else client.create_experiment(name, location)
        identity = f"{int(self._run.read('run.json')['id'], 16):032x}"
        if found := client.search_runs([experiment], f"tags.`rayexp.id` = '{identity}'"):
            return client, found[0]
        tags = {"rayexp.id": identity, **self._tags()}
        return client, client.create_run(experiment, tags=tags, run_name=self._run.path.name)

    def _tags(self) -> dict[str, str]:
        config = self._run.config
        task = {None: "maze", "maze": "procgen-maze"}.get(config.game, str(config.game))
        return {"task": task, "method": config.method, "core": config.model.core}

    def _copy_numbers(self, client: "MlflowClient", tracked: "TrackedRun") -> None:
        from mlflow.entities import Metric, Param, RunTag

        run, now = self._run, int(time.time() * 1000)
        copied = int(tracked.data.tags.get("rayexp.iterations", -1))
        points = [
            (key, value, row["steps"])
            for row in run.curve
            for key, value in row.items()
            if row["iteration"] > copied
        ]
        for file in run.path.glob("results/*.json"):
            saved = (run.result(file.stem) or {}).get("result", {})
            for key, value in leaves({file.stem: saved}):
                if isinstance(value, int | float) and tracked.data.metrics.get(key) != value:
                    points.append((key, value, run.curve[-1]["steps"]))
        # A parameter can't change, so what a resumed run changes is shown as a tag.
        settings, logged = flatten(dump(run.config)), tracked.data.params
        params = [Param(key, str(value)) for key, value in settings.items() if key not in logged]
        tags = [
            RunTag(f"resumed.{key}", str(value))
            for key, value in settings.items()
            if logged.get(key, str(value)) != str(value) or f"resumed.{key}" in tracked.data.tags
        ]
        metrics = [Metric(key, value, now, int(step)) for key, value, step in points]
        client.log_batch(tracked.info.run_id, metrics, params, tags)
        if run.checkpoints:
            client.set_tag(tracked.info.run_id, "rayexp.iterations", run.iterations)

    def _copy_files(self, client: "MlflowClient", run_id: str) -> None:
        folder = self._run.path
        if "checkpoints" not in self._copied:
            # The newest one there may have been cut short.
            there = sorted(entry.path for entry in client.list_artifacts(run_id, "checkpoints"))
            self._copied = dict.fromkeys(["checkpoints", *there[:-1]], 0)
        for checkpoint in self._run.checkpoints:
            if (name := f"checkpoints/{checkpoint.name}") not in self._copied:
                client.log_artifacts(run_id, str(checkpoint), name)
                self._copied[name] = 0
        for file in (
            file for pattern in _OUTPUTS for file in folder.glob(pattern) if file.is_file()
        ):
            if self._copied.get(str(file)) != (changed := file.stat().st_mtime_ns):
                client.log_artifact(
                    run_id, str(file), None if file.parent == folder else file.parent.name
                )
                self._copied[str(file)] = changed


def leaves(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def ui_command(port: int) -> list[str]:
    """MLflow's server for this folder's runs, on loopback. Its settings go in the environment."""
    uri = tracking_uri()
    if uri.startswith(("http://", "https://")):
        raise InputError("MLFLOW_TRACKING_URI names a server: open that address in a browser.")
    if not os.environ.get("MLFLOW_TRACKING_URI") and not (RUNS / "mlflow.db").exists():
        raise InputError(f"{RUNS.resolve()} has no runs. Run this where you ran rayexp train.")
    _set_defaults()
    os.environ["MLFLOW_BACKEND_STORE_URI"] = uri
    log.info("The MLflow UI is starting at http://127.0.0.1:%d. Ctrl-C stops it.", port)
    options = "--host", "127.0.0.1", "--port", str(port), "--workers", "1"
    return [sys.executable, "-P", "-m", "mlflow", "server", *options]


def _set_defaults() -> None:
    os.environ.update(_DEFAULTS | os.environ)
