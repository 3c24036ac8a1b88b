"""Reads a recording's trials from NPZ, Parquet or CSV, or from arrays or a table in memory."""

import csv
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rayexp.analysis.alignment import MAX_COLUMNS
from rayexp.analysis.recurrence import MIN_STEPS
from rayexp.errors import InputError

MAX_BYTES = 2**31  # of a file's contents
_UNIT = re.compile(r"(?:h|state)_?(\d+)")


class Trial(NamedTuple):
    """`[steps, size]` states, and `[steps, 2]` x and y if they were recorded."""

    name: str
    states: NDArray[np.float32]
    positions: NDArray[np.float32] | None


def read_trials(source: Any) -> list[Trial]:
    named = isinstance(source, str | os.PathLike)
    try:
        content = _opened(Path(source).expanduser()) if named else source
        return _trials(**(_from_arrays if isinstance(content, Mapping) else _from_table)(content))
    except (OSError, ValueError, EOFError, BadZipFile, csv.Error) as error:
        raise InputError(f"Can't read {source if named else 'the recording'}: {error}") from None


def _opened(path: Path) -> Any:
    _check_size(path.stat().st_size)
    if path.suffix.lower() == ".npz":
        with ZipFile(path) as archive:
            _check_size(sum(entry.file_size for entry in archive.infolist()))
        with np.load(path) as arrays:
            return dict(arrays)
    if path.suffix.lower() == ".parquet":
        about = pq.read_metadata(path).to_dict()["row_groups"]
        _check_size(4 * sum(column["num_values"] for rows in about for column in rows["columns"]))
        return pq.read_table(path).to_pandas()
    with path.open(encoding="utf-8-sig", newline="") as file:
        header = file.readline(2**20)
    separator = max(",;\t", key=header.count)
    # pandas would rename a second column of one name, and hide the mistake.
    names = next(csv.reader([header], delimiter=separator), [])
    table = pd.read_csv(path, sep=separator, encoding="utf-8-sig", index_col=False)
    return table.set_axis(names, axis=1)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes.")


def _from_arrays(arrays: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.lower(): np.asarray(values) for name, values in arrays.items()}
    states, positions, trial = (given.get(name) for name in ("states", "positions", "trial"))
    if states is None or states.ndim != (3 if trial is None else 2):
        raise ValueError(
            "it needs states, as [trials, steps, size], or as [rows, size] with trial as [rows]."
        )
    for name, values, shape in (
        ("positions", positions, (*states.shape[:-1], 2)),
        ("trial", trial, states.shape[:1]),
    ):
        if values is not None and values.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {values.shape}.")
    return {
        "trial": np.arange(len(states)).repeat(states.shape[1]) if trial is None else trial,
        "states": _numbers("states", states.reshape(-1, states.shape[-1])),
        "positions": None if positions is None else _numbers("positions", positions.reshape(-1, 2)),
    }


def _from_table(table: pd.DataFrame) -> dict[str, Any]:
    table = table.rename(columns=lambda name: str(name).strip().lower()).dropna(how="all")
    for name in table.columns[table.columns.duplicated()].difference([""]):
        raise ValueError(f"it has two columns named {name}.")
    units = sorted((int(m[1]), name) for name in table if (m := _UNIT.fullmatch(name)))
    if "trial" not in table or not (units or "state" in table) or ("x" in table) != ("y" in table):
        raise ValueError(
            "it needs the columns trial and h0, h1, ... (or state, of lists), and may have step, "
            f"and x with y. It has: {', '.join(table.columns[:8])}."
        )

    def columns(*names: str) -> NDArray[np.float32]:
        return np.column_stack([_numbers(f"column {name}", table[name]) for name in names])

    if "step" in table:
        _numbers("column step", table["step"])
        if table.duplicated(["trial", "step"]).any():
            raise ValueError("a trial has two rows of one step. Count steps on across episodes.")
        table = table.sort_values("step", kind="stable")
    return {
        "trial": table["trial"].to_numpy(),
        "states": columns(*(name for _, name in units))
        if units
        else _numbers("state", table["state"].tolist()),
        "positions": columns("x", "y") if "x" in table else None,
    }


def _numbers(name: str, values: Any) -> NDArray[np.float32]:
    try:
        numbers = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, with a decimal point: {error}.") from None
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} has an empty cell, NaN or infinity.")
    return numbers


def _trials(trial: Any, states: NDArray[Any], positions: NDArray[Any] | None) -> list[Trial]:
    numbers, names = pd.factorize(trial, sort=True)
    if not len(numbers) or numbers.min() < 0:
        raise ValueError("it has no rows, or a row with no trial.")
    if states.ndim != 2 or not 1 <= states.shape[1] <= MAX_COLUMNS:
        raise ValueError(f"a state must be a list of 1 to {MAX_COLUMNS:,} values.")
    if (lengths := np.bincount(numbers)).min() < MIN_STEPS:
        short = names[lengths.argmin()]
        raise ValueError(f"trial {short} has {lengths.min()} steps, and a loop needs {MIN_STEPS}.")
    parts = np.split(np.argsort(numbers, kind="stable"), lengths.cumsum()[:-1])
    return [
        Trial(str(name), states[rows], None if positions is None else positions[rows])
        for name, rows in zip(names, parts, strict=True)
    ]
