"""The run folder. Whatever is written to it appears whole or not at all."""

import csv
import fnmatch
import json
import os
import platform
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rayexp.config import TrainConfig
from rayexp.errors import InputError, WriteError, suggest
from rayexp.loading import PRESETS, dump, read_yaml, resolve
from rayexp.settings import Settings
from rayexp.storage import Store, is_uri
from rayexp.version import __version__

FORMAT = 1
TRAIN = "train"  # the kind of a policy's run
POLICY_FILE, TRAINER_FILE, STATE_FILE = "policy.safetensors", "trainer.safetensors", "state.json"
_LOCK, _STAGING = ".lock", ".partial"
_LIBRARIES = "ray", "torch", "numpy", "numba"

Location = str | os.PathLike[str]
Row = dict[str, float]  # one point of the learning curve


@dataclass(frozen=True)
class Run:
    """A run folder; `docs/run-folders.md` gives its format. It can be used as a path.

    If it is in a `store`, `path` has only the copies that `file` has fetched.
    """

    path: Path
    store: Store | None = field(default=None, compare=False, repr=False)

    def __fspath__(self) -> str:
        return self.store.uri if self.store else str(self.path)

    __str__ = __fspath__

    @classmethod
    def at(cls, location: Location) -> "Run":
        """The folder at a path or a storage URI, which need not hold a run."""
        if is_uri(location):
            return cls((store := Store(os.fspath(location))).copy, store)
        return cls(Path(location).expanduser().resolve())

    @classmethod
    def open(cls, source: Location) -> "Run":
        """A run folder, or a bundled checkpoint by name."""
        bundled = {path.parent.name: path.parent for path in sorted(PRESETS.glob("*/run.json"))}
        name = os.fspath(source)
        if not (run := cls.at(source)).exists:
            if name.lower() not in bundled:
                raise InputError(
                    f"{name} is neither a run folder (it has no run.json) nor a bundled "
                    f"checkpoint. {suggest(name, bundled)}"
                )
            run = cls.at(bundled[name.lower()])
        if (found := run.read("run.json").get("format")) != FORMAT:
            raise InputError(
                f"{name} has format {found}, and this rayexp reads {FORMAT}. Upgrade it."
            )
        return run

    @classmethod
    def create(cls, out: Location | None, name: str, config: Settings, **notes: Any) -> "Run":
        """Start a run in `out`, which must be new or empty, or else in a new one among the runs."""
        run = cls.at(_new_folder(name)) if out is None else check_free(out)
        versions = {"rayexp": __version__, **{name: version(name) for name in _LIBRARIES}}
        about = {"format": FORMAT, "id": uuid.uuid4().hex, "name": name, **notes}
        about["versions"] = versions | {"python": platform.python_version()}
        with run.locked():
            check_free(run)
            with run.writing("run.json") as path:
                path.write_text(as_json(about))
                run.write_config(config)
        return run

    @property
    def exists(self) -> bool:
        return self.has("run.json")

    @property
    def bundled(self) -> bool:
        return self.path.is_relative_to(PRESETS.resolve())

    def check_kind(self, wanted: str) -> None:
        if (kind := self.read("run.json").get("kind", TRAIN)) != wanted:
            raise InputError(f"{self} is a run of `rayexp {kind}`, not of `rayexp {wanted}`.")

    @property
    def config(self) -> TrainConfig:
        self.check_kind(TRAIN)
        return resolve(TrainConfig, read_yaml(self.file("config.yaml")))

    @property
    def checkpoints(self) -> list[Path]:
        """Oldest first. Each is named for its iteration."""
        names = self.glob(f"checkpoints/*/{STATE_FILE}" if self.store else "checkpoints/*")
        numbers = filter(str.isdecimal, (name.split("/")[1] for name in names))
        return [self.path / "checkpoints" / number for number in sorted(numbers, key=int)]

    @property
    def iterations(self) -> int:
        """How many had finished at the last checkpoint."""
        return max((int(path.name) for path in self.checkpoints), default=0)

    @property
    def curve(self) -> list[Row]:
        """One row for each checkpoint."""
        last = self.checkpoints[-1:]
        rows = self.read("curve.json") if last else []
        return [row for row in rows if row["iteration"] <= int(last[0].name)]

    def result(self, name: str) -> dict[str, Any] | None:
        """A study's saved result, if it describes the last checkpoint."""
        file = f"results/{name}.json"
        saved = self.read(file) if self.has(file) else None
        return saved if saved and saved["iteration"] == self.iterations else None

    def has(self, name: str) -> bool:
        return name in self.store.names if self.store else os.path.isfile(self.path / name)

    def glob(self, pattern: str) -> list[str]:
        """The names that match, in order. In a store, only files do."""
        if not self.store:
            return sorted(str(path.relative_to(self.path)) for path in self.path.glob(pattern))
        deep = (name for name in self.store.names if name.count("/") == pattern.count("/"))
        return sorted(fnmatch.filter(deep, pattern))

    def file(self, name: str | Path) -> Path:
        """A local path at which to read a file or folder, given its name or its place in `path`."""
        path = self.path / name
        if self.store:
            self.store.fetch(str(path.relative_to(self.path)))
        return path

    def locate(self, name: str | Path = "") -> Path | str:
        """Where a file is kept: its path, or its URI."""
        path = self.path / name
        if not self.store:
            return path
        return "/".join([self.store.uri, *path.relative_to(self.path).parts])

    def read(self, name: str | Path) -> Any:
        try:
            return json.loads(self.file(name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Can't read {self.locate(name)}: {error}") from None

    def write(self, name: str, content: Any) -> None:
        with self.writing(name) as path:
            path.write_text(as_json(content))

    def write_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        with self.writing(name) as path:
            write_csv(path, rows)

    def write_config(self, config: Settings) -> None:
        with self.writing("config.yaml") as path:
            path.write_text(yaml.safe_dump(dump(config), sort_keys=False))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path at which to make a file or folder; it becomes `name` once it is stored."""
        staging, target = self.path / f"{_STAGING}-{uuid.uuid4().hex}", self.path / name
        try:
            (staged := staging / name).parent.mkdir(parents=True)
            yield staged
            made = [staged, *staged.rglob("*")]
            for path in made:
                _flush(path)
            # A store can't rename a folder, so there the state file vouches for a checkpoint.
            made.sort(key=lambda path: path.name == STATE_FILE)
            files = [str(path.relative_to(staging)) for path in made if path.is_file()]
            with self.store.sending(staging, files) if self.store else nullcontext():
                target.parent.mkdir(parents=True, exist_ok=True)
                if self.store and target.is_dir():
                    shutil.rmtree(target)
                staged.replace(target)
            _flush(target.parent)
        except WriteError:
            raise
        except OSError as error:
            raise WriteError(
                f"Can't write {self.locate(name)}: {error.strerror or error}. What was saved "
                "before is whole. Put that right, and add --resume."
            ) from None
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def remove(self, name: str) -> None:
        """A file or folder, if it is there."""
        if self.store:
            self.store.remove(name)
        if (path := self.path / name).is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The lock ends with the process, however that ends."""
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / _LOCK).acquire(timeout=0))
                if self.store:
                    stack.enter_context(self.store.locked())
            except Timeout, BlockingIOError:
                raise InputError(f"Another command is writing {self}. Wait, or stop it.") from None
            except OSError as error:
                raise InputError(f"Can't write {self}: {error}. Choose another --out.") from None
            for torn in self.path.glob(f"{_STAGING}*"):
                shutil.rmtree(torn)
            yield


def runs_folder() -> Run:
    """Where new runs go."""
    return Run.at(os.environ.get("RAYEXP_RUNS") or "runs")


def check_free(out: Location) -> Run:
    """A folder in which nothing would be overwritten."""
    run = out if isinstance(out, Run) else Run.at(out)
    if run.exists:
        raise InputError(f"{run} already holds a run. Add --resume, or choose another --out.")
    if run.store.names if run.store else run.path.is_file() or set(run.glob("*")) - {_LOCK}:
        raise InputError(f"{run} exists and is not an empty folder. Choose another --out.")
    return run


def newest_run(name: str, copy_of: str | None = None) -> Run | None:
    """The last of the runs that has this `name`, and is a copy of that id or of none."""
    folders: Sequence[Location]
    if (root := runs_folder()).store:
        folders = root.store.folders_with("run.json")
    else:
        folders = [f.parent for f in sorted(root.path.glob("*/run.json"), key=os.path.getmtime)]
    for folder in folders[::-1]:
        about = (run := Run.open(folder)).read("run.json")
        if (about["name"], about.get("copy_of")) == (name, copy_of):
            return run
    return None


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        table.writeheader()
        table.writerows(rows)


def as_json(content: Any) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def _new_folder(name: str) -> Location:
    stem, root = f"{name}-{datetime.now():%Y%m%d-%H%M%S}", runs_folder()
    if root.store:
        return root.locate(f"{stem}-{uuid.uuid4().hex[:6]}")
    attempts = count(1)
    path = root.path / stem
    while True:
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            path = root.path / f"{stem}-{next(attempts)}"
        else:
            return path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
