"""Tells what kind of thing a path names, without opening anything that could run code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayexp.errors import InputError, suggest

FORMATS = {"sb3": "a RecurrentPPO model", "rllib": "an RLlib checkpoint", "torch": "a torch module"}
RECORDINGS = ".npz", ".parquet", ".csv", ".tsv"


def is_recording(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return (path := Path(source)).suffix.lower() in RECORDINGS and not path.is_dir()
    return isinstance(source, Mapping) or hasattr(source, "to_parquet")


def is_rllib(folder: str | Path) -> bool:
    return os.path.exists(os.path.join(folder, "rllib_checkpoint.json"))


def check_format(source: Any, format: str | None, normalizer: Any = None) -> str | None:
    """`format` in lower case. Without one, `source` may not be another library's checkpoint."""
    path, name = Path(source).expanduser(), format and format.strip().lower()
    if normalizer is not None and name != "sb3":
        raise InputError("--normalizer is for --format sb3.")
    if name is None:
        if is_recording(path):
            raise InputError(f"{source} is a recording, not a policy. Only analyze takes one.")
        if path.is_file() or is_rllib(path):
            raise InputError(
                f"{source} is not a run folder. If it is another library's policy, opening it can "
                f"run code, so name its format if you trust it: --format {'|'.join(FORMATS)}, or "
                "format= in Python."
            )
    elif name not in FORMATS:
        raise InputError(f"Unknown format {format!r}. {suggest(name, FORMATS)}")
    elif not (path.exists() or (name == "torch" and ":" in str(source))):
        raise InputError(f"{source} doesn't exist.")
    return name
