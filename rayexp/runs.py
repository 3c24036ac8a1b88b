"""The run folder. Whatever is written to it appears whole or not at all."""

import csv
import json
import os
import platform
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rayexp.config import TrainConfig
from rayexp.errors import InputError, suggest
from rayexp.loading import PRESETS, dump, read_yaml, resolve
from rayexp.settings import Settings

FORMAT = 1
TRAIN = "train"  # the kind of a policy's run
RUNS = Path("runs")
POLICY_FILE, TRAINER_FILE, STATE_FILE = "policy.safetensors", "trainer.safetensors", "state.json"
_LOCK = ".lock"
_LIBRARIES = "rayexp", "ray", "torch", "numpy", "numba"

Row = dict[str, float]  # one point of the learning curve


@dataclass(frozen=True)
class Run:
    """A run folder; `docs/run-folders.md` gives its format. It can be used as a path."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> "Run":
        """A run folder, or a bundled checkpoint by name."""
        bundled = {path.parent.name: path.parent for path in sorted(PRESETS.glob("*/run.json"))}
        name = os.fspath(source)
        path = Path(name).expanduser()
        if not (path / "run.json").is_file():
            if name.lower() not in bundled:
                raise InputError(
                    f"{name} is neither a run folder (it has no run.json) nor a bundled "
                    f"checkpoint. {suggest(name, bundled)}"
                )
            path = bundled[name.lower()]
        run = cls(path.resolve())
        if (found := run.read("run.json").get("format")) != FORMAT:
            raise InputError(
                f"{name} has format {found}, and this rayexp reads {FORMAT}. Upgrade it."
            )
        return run

    @classmethod
    def create(
        cls, out: str | os.PathLike[str] | None, name: str, config: Settings, **notes: Any
    ) -> "Run":
        """Start a run in `out`, which must be new or empty, or else in a new folder of `./runs`."""
        run = cls(_new_folder(name) if out is None else check_free(out))
        with run.locked():
            check_free(run)
            run.write_config(config)
            versions = {name: version(name) for name in _LIBRARIES}
            about = {"format": FORMAT, "id": uuid.uuid4().hex, "name": name, **notes}
            run.write(
                "run.json", about | {"versions": versions | {"python": platform.python_version()}}
            )
        return run

    @property
    def bundled(self) -> bool:
        return self.path.is_relative_to(PRESETS.resolve())

    def check_kind(self, wanted: str) -> None:
        if (kind := self.read("run.json").get("kind", TRAIN)) != wanted:
            raise InputError(f"{self.path} is a run of `rayexp {kind}`, not of `rayexp {wanted}`.")

    @property
    def config(self) -> TrainConfig:
        self.check_kind(TRAIN)
        return resolve(TrainConfig, read_yaml(self.path / "config.yaml"))

    @property
    def checkpoints(self) -> list[Path]:
        """Oldest first. Each is named for its iteration."""
        found = (path for path in self.path.glob("checkpoints/*") if path.name.isdecimal())
        return sorted(found, key=lambda path: int(path.name))

    @property
    def iterations(self) -> int:
        """How many had finished at the last checkpoint."""
        return max((int(path.name) for path in self.checkpoints), default=0)

    @property
    def curve(self) -> list[Row]:
        """One row for each checkpoint."""
        last = self.iterations
        rows = self.read("curve.json") if self.checkpoints else []
        return [row for row in rows if row["iteration"] <= last]

    def result(self, name: str) -> dict[str, Any] | None:
        """A study's saved result, if it describes the last checkpoint."""
        file = f"results/{name}.json"
        saved = self.read(file) if (self.path / file).exists() else None
        return saved if saved and saved["iteration"] == self.iterations else None

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Can't read {self.path / name}: {error}") from None

    def write(self, name: str, content: Any) -> None:
        with self.writing(name) as path:
            path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")

    def write_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        with self.writing(name) as path, path.open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            table.writeheader()
            table.writerows(rows)

    def write_config(self, config: Settings) -> None:
        with self.writing("config.yaml") as path:
            path.write_text(yaml.safe_dump(dump(config), sort_keys=False))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path at which to make a file or folder; it becomes `name` once it is on disk."""
        target = self.path / name
        staging = self.path / ".partial"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield staging / target.name
            for path in staging.rglob("*"):
                _flush(path)
            (staging / target.name).replace(target)
            _flush(target.parent)
        finally:
            shutil.rmtree(staging)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The lock ends with the process, however that ends."""
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another command is writing {self.path}. Wait, or stop it.") from None
        except OSError as error:
            raise InputError(f"Can't write {self.path}: {error}. Choose another --out.") from None
        with lock:
            yield


def check_free(out: str | os.PathLike[str]) -> Path:
    """The absolute path of a folder in which nothing would be overwritten."""
    if "://" in os.fspath(out):
        raise InputError(f"{out} is a URI. Give --out a local or mounted path.")
    path = Path(out).expanduser().resolve()
    if (path / "run.json").exists():
        raise InputError(f"{path} already holds a run. Add --resume, or choose another --out.")
    if path.exists() and (not path.is_dir() or {entry.name for entry in path.iterdir()} - {_LOCK}):
        raise InputError(f"{path} exists and is not an empty folder. Choose another --out.")
    return path


def newest_run(name: str, copy_of: str | None = None) -> Run | None:
    """The last run under `./runs` that has this `name`, and is a copy of that id or of none."""
    for path in sorted(RUNS.glob("*/run.json"), key=os.path.getmtime, reverse=True):
        about = (run := Run.open(path.parent)).read("run.json")
        if (about["name"], about.get("copy_of")) == (name, copy_of):
            return run
    return None


def _new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    attempts = count(1)
    path = RUNS / stem
    while True:
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            path = RUNS / f"{stem}-{next(attempts)}"
        else:
            return path.resolve()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
