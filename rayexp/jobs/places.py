"""Rewrites a command's paths and settings, so that on a cluster they mean what they do here."""

import os
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from sqlalchemy import URL

from rayexp.addresses import check_no_password
from rayexp.errors import InputError
from rayexp.formats import is_rllib
from rayexp.jobs.packing import Package
from rayexp.runs import Run, runs_folder
from rayexp.storage import check_uri, is_uri
from rayexp.tracking import database_file

RUNS, TRACKING = "RAYEXP_RUNS", "MLFLOW_TRACKING_URI"
# Ray shows and logs a job's variables, so no credential is among them.
_FORWARDED = RUNS, TRACKING, "MLFLOW_EXPERIMENT_NAME", "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"


class Places:
    """Leaves a mark near each local path that matters. Those that the cluster sees are shared."""

    def __init__(self, words: Sequence[str], stack: ExitStack) -> None:
        self._words = [part for word in words for part in _split_out(word)]
        self._variables = {name: os.environ[name] for name in _FORWARDED if os.environ.get(name)}
        for name, value in self._variables.items():
            check_no_password(name, value, "Set it where the cluster's nodes start Ray instead.")
        for word in filter(is_uri, self._words):
            check_uri(word)

        self._folders = {k: _path(w) for k, w in enumerate(self._words) if self._is_folder(k)}
        self._runs, self._database = runs_folder(), database_file(self._variables.get(TRACKING, ""))
        local = [*self._folders.values(), self._database, not self._runs.store and self._runs.path]
        self.marks: dict[str, Path] = {}
        for path in (path for path in local if isinstance(path, Path)):
            near = next(folder for folder in (path, *path.parents) if folder.is_dir())
            with suppress(OSError):
                (mark := near / f".rayexp-{uuid.uuid4().hex}").touch()
                stack.callback(mark.unlink)
                self.marks[str(mark)] = path

    def words(self, seen: Collection[str], package: Package) -> list[str]:
        """A run that isn't shared is brought along, and the job refuses to write to it."""
        words, verbs = list(self._words), 2 if self._words[0] == "can" else 1
        for k, word in enumerate(words[verbs:], verbs):
            key, equals, value = word.partition("=")
            if path := self._folders.get(k):
                if words[k - 1] == "--out":
                    self._check(path, seen, "--out")
                words[k] = str(path) if self._shared(path, seen) else package.add(path)
            elif os.path.isfile(file := os.path.expanduser(word)) or is_rllib(file):
                words[k] = package.add(_path(file))
            elif equals and key.lower() == "phase_a.snapshot" and _path(value).is_file():
                words[k] = f"{key}={package.add(_path(value))}"
        return words

    def variables(self, seen: Collection[str], clusters_own: Collection[str]) -> dict[str, str]:
        """This shell's come first, then the cluster's own, and then `./runs` if it is shared."""
        variables, runs = dict(self._variables), self._runs
        if RUNS in variables and not runs.store:
            self._check(runs.path, seen, RUNS)
        if RUNS in variables or (RUNS not in clusters_own and self._shared(runs.path, seen)):
            variables[RUNS] = str(runs)
        if self._database:
            self._check(self._database, seen, TRACKING, "a server")
            variables[TRACKING] = str(URL.create("sqlite", database=str(self._database)))
        return variables

    def _is_folder(self, k: int) -> bool:
        word, verb = self._words[k], self._words[0]
        if k == 0 or is_uri(word) or (k, verb) == (1, "can"):
            return False
        new = verb in ("train", "sweep", "can") and "--resume" not in self._words
        return self._words[k - 1] == "--out" or (not new and Run.at(word).exists)

    def _shared(self, path: Path, seen: Collection[str]) -> bool:
        return any(self.marks[mark] == path for mark in seen)

    def _check(self, path: Path, seen: Collection[str], name: str, fix: str = "") -> None:
        if not self._shared(path, seen):
            raise InputError(
                f"{name} is {path}, which this machine and the cluster don't share, so results "
                f"there would be out of reach. Use {fix or 'a storage URI'}, or a shared disk."
            )


def _path(word: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(word)))


def _split_out(word: str) -> Iterator[str]:
    yield from word.split("=", 1) if word.startswith(("--out=", "--normalizer=")) else [word]
