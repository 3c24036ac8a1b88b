"""What a job brings with it: the files that it may read, and the packages that it needs."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement

from rayexp.errors import InputError

MAX_BYTES, MAX_FILES = 2**28, 10_000
LARGE_BYTES = 2**23  # a larger file goes only if the command names it
_LEFT_OUT = "runs", "rayexp", "mlruns", "mlartifacts", "__pycache__", "node_modules"
_MARKS_OF_NO_CODE = "run.json", "pyvenv.cfg", "conda-meta"

log = logging.getLogger(__name__)


class Package:
    """A folder that becomes the job's own. It starts with this one's code and small files."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._bytes, self._files = folder, 0, 0
        large = []
        for file in _own_files():
            if file.stat().st_size > LARGE_BYTES:
                large.append(str(file))
            else:
                self._copy(file, file)
        if large:
            log.info("Left out, as over %d MB: %s", LARGE_BYTES // 2**20, ", ".join(large[:10]))

    def add(self, path: Path) -> str:
        """Bring a file or a run folder, and return its name in the job."""
        inside = path.is_relative_to(Path.cwd())
        name = path.relative_to(Path.cwd()) if inside else Path(f"input-{self._files}", path.name)
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            self._copy(file, name / file.relative_to(path))
        return f"./{name}"

    def _copy(self, file: Path, name: Path) -> None:
        if (target := self.folder / name).exists():
            return
        self._bytes, self._files = self._bytes + file.stat().st_size, self._files + 1
        if self._bytes > MAX_BYTES or self._files > MAX_FILES:
            raise InputError(
                f"A job brings at most {MAX_BYTES // 2**20} MB in {MAX_FILES:,} files, and {file} "
                "is past that. Submit from a folder with just your code and config."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def copy_of_rayexp(folder: Path) -> Path:
    """With numba's cache, which is keyed by source and processor, and spares compiling.

    Ray hashes a module twice, and loses it if another process has compiled a kernel in between.
    """
    passing = shutil.ignore_patterns("*.pyc*", "*.tmp*")
    return shutil.copytree(Path(__file__).parents[1], folder / "rayexp", ignore=passing)


def requirements() -> list[Requirement]:
    listed = map(Requirement, requires("rayexp") or ())
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]


def lacking(installed: Mapping[str, str | None]) -> list[str]:
    """What a cluster with these versions must install, pinned to this machine's."""
    names = [
        each.name
        for each in requirements()
        if not (found := installed[each.name]) or not each.specifier.contains(found, True)
    ]
    if "ray" in names and not installed["ray"]:
        raise InputError(
            "The cluster's `python` has no Ray. Start Ray with its environment active."
        )
    if "ray" in names:
        raise InputError(f"The cluster has Ray {installed['ray']}. rayexp needs {version('ray')}.")
    return [f"{name}=={version(name).partition('+')[0]}" for name in names]


def _own_files() -> Iterator[Path]:
    """Hidden ones stay behind, since they hold history and secrets."""
    for folder, inner, files in os.walk("."):
        inner[:] = [
            name
            for name in sorted(inner)
            if not name.startswith(".")
            and name not in _LEFT_OUT
            and not any(os.path.exists(f"{folder}/{name}/{mark}") for mark in _MARKS_OF_NO_CODE)
        ]
        found = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
        yield from filter(Path.is_file, found)
