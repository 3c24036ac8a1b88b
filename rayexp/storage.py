"""A folder in an object store, whose files are read through local copies."""

import hashlib
import os
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rayexp.errors import InputError

LEASE_SECONDS, RENEW_SECONDS = 20, 3
_CLAIMS = ".claims"
_COPYING = threading.RLock()  # MLflow's thread reads the copies that the command writes


def is_uri(location: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(location)


def check_uri(uri: str) -> str:
    """It is printed and recorded, so it may hold no secret."""
    scheme, _, rest = uri.strip().partition("://")
    if "@" in rest or "?" in rest:
        raise InputError(
            "A storage URI may hold no @ or ?. Give credentials and the endpoint in the "
            "environment, as with AWS_PROFILE and AWS_ENDPOINT_URL."
        )
    parts = rest.rstrip("/").split("/")
    if scheme.lower() not in ("s3", "gs") or {"", ".", ".."}.intersection(parts):
        raise InputError(f"{uri} is neither a path, s3://BUCKET/FOLDER nor gs://BUCKET/FOLDER.")
    return f"{scheme.lower()}://{'/'.join(parts)}"


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="rayexp-")


class Store:
    """Nothing is contacted until it is needed. `copy` lasts as long as this process."""

    def __init__(self, uri: str) -> None:
        self.uri = check_uri(uri)
        self._root = self.uri.partition("://")[2]
        self._fresh: set[str] = set()
        self._claim: _Claim | None = None

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.uri,)

    @property
    def copy(self) -> Path:
        digest = hashlib.sha256(self.uri.encode()).hexdigest()[:16]
        return Path(_scratch().name, digest, self._root.rpartition("/")[2])

    @cached_property
    def names(self) -> frozenset[str]:
        """Its files. They are listed once, and again when it is locked."""
        found = (info.path[len(self._root) + 1 :] for info in self._list("", True) if info.is_file)
        return frozenset(name for name in found if not name.startswith("."))

    def folders_with(self, file: str) -> list[str]:
        """The URIs of its folders that have `file`, from the oldest such file to the newest."""
        paths = [f"{info.path}/{file}" for info in self._list("") if not info.is_file]
        found = [info for info in self._files.get_file_info(paths) if info.is_file]
        found.sort(key=lambda info: (info.mtime, info.path))
        return [f"{self.uri}/{info.path.split('/')[-2]}" for info in found]

    def fetch(self, name: str) -> None:
        """Bring the copy of a file, or of a folder's files, up to date."""
        with _COPYING:
            if not (wanted := self._within(name)) and (self.copy / name).is_file():
                (self.copy / name).unlink()
            for file in wanted - self._fresh:
                with self._files.open_input_stream(f"{self._root}/{file}", None) as source:
                    content = source.readall()
                (target := self.copy / file).parent.mkdir(parents=True, exist_ok=True)
                (arriving := self.copy / ".arriving").write_bytes(content)
                arriving.replace(target)
                self._fresh.add(file)

    @contextmanager
    def sending(self, folder: Path, names: Sequence[str]) -> Iterator[None]:
        """Upload `folder`'s files in order. The block then moves them into `copy`."""
        with _COPYING:
            for name in names:
                self._check_claim()
                self._put(name, (folder / name).read_bytes())
            yield
            self._fresh.update(names)
            self.names = self.names.union(names)

    def remove(self, name: str) -> None:
        with _COPYING:
            for file in sorted(self._within(name)):
                self._check_claim()
                self._files.delete_file(f"{self._root}/{file}")
                self.names -= {file}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raises `BlockingIOError` if it has another writer, and waits out one that was killed."""
        self._claim = claim = _Claim(self)
        try:
            claim.take()
            vars(self).pop("names", None)
            self._fresh.clear()
            yield
        finally:
            self._claim = None
            claim.release()

    @cached_property
    def _files(self) -> Any:
        from pyarrow.fs import FileSystem

        try:
            return FileSystem.from_uri(self.uri.removesuffix(self._root.partition("/")[2]))[0]
        except (OSError, ValueError) as error:
            raise self._unreachable(error) from None

    def _list(self, name: str, recursive: bool = False) -> list[Any]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(f"{self._root}/{name}".rstrip("/"), True, recursive)
        try:
            return self._files.get_file_info(selector)
        except OSError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> InputError:
        return InputError(f"Can't read {self.uri}: {error}. Check its name and your credentials.")

    def _put(self, name: str, content: bytes) -> None:
        with self._files.open_output_stream(f"{self._root}/{name}", None) as target:
            target.write(content)

    def _within(self, name: str) -> set[str]:
        if name in self.names:
            return {name}
        return {file for file in self.names if file.startswith(f"{name}/")}

    def _check_claim(self) -> None:
        if self._claim:
            self._claim.check()


class _Claim:
    """A lock made of a file that its holder keeps rewriting.

    Each contender writes its own file and then lists them all, so two can't both see none.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._name = store, f"{_CLAIMS}/{uuid.uuid4().hex}"
        self._path = f"{store._root}/{self._name}"
        self._released, self._renewing = threading.Event(), threading.Lock()
        self._renewed: float | None = None

    def take(self) -> None:
        self._write()
        threading.Thread(target=self._keep, daemon=True).start()
        first = others = self._others()
        while others:
            # The store's clock decides, so that machines' clocks needn't agree.
            now = self._store._files.get_file_info(self._path).mtime
            if all((now - seen).total_seconds() > LEASE_SECONDS for seen in others.values()):
                for path in others:
                    with suppress(FileNotFoundError):
                        self._store._files.delete_file(path)
                return
            time.sleep(1)
            others = self._others()
            if others.items() - first.items():
                raise BlockingIOError

    def check(self) -> None:
        """After a pause, as when a laptop sleeps, someone else may have taken over."""
        if time.time() - (self._renewed or 0) > LEASE_SECONDS / 2:
            self._renew()

    def release(self) -> None:
        self._released.set()
        with self._renewing, suppress(OSError):
            if self._renewed:
                self._store._files.delete_file(self._path)

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            if self._released.is_set():
                return
            if not self._store._files.get_file_info(self._path).is_file:
                raise OSError("another command has taken over the folder")
            self._write()

    def _write(self) -> None:
        began = time.time()
        self._store._put(self._name, b"held")
        self._renewed = began

    def _others(self) -> dict[str, Any]:
        claims = self._store._list(_CLAIMS)
        return {info.path: info.mtime for info in claims if info.path != self._path}
