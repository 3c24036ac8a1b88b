"""Fetches OpenAI's Procgen on first use. Only its C library and its pictures are used.

The wheel is for Python 3.10 and an old NumPy, so it is unpacked into a cache, not installed.
"""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from filelock import FileLock
from platformdirs import user_cache_path

from rayexp.errors import InputError

VERSION = "0.10.7"
SHA256 = "4b594d14e42f0f2166e59a9e294477b906eb99c90c3343b570b7124cbc865f53"
_DOWNLOAD = (
    *("download", "--no-deps", "--only-binary=:all:", "--python-version=3.10"),
    *("--platform=manylinux2014_x86_64", f"procgen=={VERSION}"),
)

log = logging.getLogger(__name__)


@cache
def library() -> tuple[ctypes.CDLL, Path]:
    """The games, and the folder of their pictures."""
    if (system := f"{platform.system()} {platform.machine()}") != "Linux x86_64":
        raise InputError(f"Procgen needs Linux on x86_64, and this is {system}.")
    home = Path(os.environ.get("RAYEXP_CACHE") or user_cache_path("rayexp")).expanduser()
    folder = home.resolve() / f"procgen-{VERSION}"
    if not folder.exists():
        try:
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not folder.exists():
                    _unpack(folder)
        except OSError as error:
            raise InputError(
                f"Can't unpack Procgen: {error}. Set RAYEXP_CACHE to a folder with 100 MB free."
            ) from None
    try:
        return ctypes.CDLL(f"{folder}/prebuilt/libenv.so"), folder / "assets"
    except OSError as error:
        fix = "Install glib (libglib2.0-0 on Debian)" if "libg" in str(error) else None
        raise InputError(f"Can't load Procgen: {error}. {fix or f'Delete {folder}'}.") from None


def _unpack(folder: Path) -> None:
    """`folder` appears whole or not at all."""
    with TemporaryDirectory(dir=folder.parent) as staging:
        wheel = next(folder.parent.glob(f"procgen-{VERSION}-*.whl"), None)
        if wheel is None:
            log.info("Fetching Procgen (36 MB) into %s", folder)
            command = sys.executable, "-P", "-m", "pip", *_DOWNLOAD, "--retries=2", "-d", staging
            # pip's own words are left out, since they can quote an index's password.
            if subprocess.run(command, capture_output=True).returncode:
                raise InputError(
                    f"pip couldn't fetch Procgen. Put the wheel from `pip {' '.join(_DOWNLOAD)}` "
                    f"into {folder.parent}."
                )
            wheel = next(Path(staging).glob("*.whl"))
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != SHA256:
            raise InputError(
                f"{wheel.name} is not OpenAI's build: its SHA-256 is not {SHA256}. "
                f"Put the right one into {folder.parent}."
            )
        with ZipFile(wheel) as archive:
            archive.extractall(staging)
        Path(staging, "procgen/data").rename(folder)
