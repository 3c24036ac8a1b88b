"""Large jobs as numbered tiles, whose tables stream into Parquet files that outlive a kill.

A tile's result depends on its number alone. A shard is a range of tiles, and is one file.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rayexp.errors import InputError
from rayexp.progress import progress
from rayexp.runs import Run

Work = Callable[[range], bytes]
Spread = Callable[[Work, list[range]], Iterator[tuple[range, bytes]]]

_SETTINGS = "_settings.json"  # Parquet readers skip names that start with an underscore


class ShardFiles:
    """Keeps each job's shards in `results/NAME/` of `run`, which `spread` computes.

    With `resume`, shards made under the same settings are kept. `count` groups a job's tiles into
    that many shards; by default each tile is one.
    """

    def __init__(self, run: Run, spread: Spread, resume: bool, count: int | None) -> None:
        self._run, self._spread, self._resume, self._count = run, spread, resume, count
        self._opened: set[str] = set()

    def fill(
        self,
        name: str,
        settings: dict[str, Any],
        tiles: int,
        work: Callable[[int], pa.Table],
        cost: Callable[[int], float] = lambda tile: 0,
    ) -> list[Path]:
        """Make sure of the first `tiles` tiles, and return all the job's files in order.

        The shards with the highest `cost` go first, so that no worker is left with a long last one.
        """
        folder, record = f"results/{name}", f"results/{name}/{_SETTINGS}"
        settings = {"iteration": self._run.iterations, "settings": settings}
        same = self._run.has(record) and self._run.read(record) == settings
        if not (same and (self._resume or name in self._opened)):
            self._run.remove(record)
            self._run.remove(folder)
            self._run.write(record, settings)
        self._opened.add(name)

        done = {tile for file in self._files(folder) for tile in tiles_of(file)}
        size, shards = -(-tiles // (self._count or tiles or 1)), list[range]()
        for tile in (tile for tile in range(tiles) if tile not in done):
            extends = shards and shards[-1].stop == tile and len(shards[-1]) < size
            shards.append(range(shards.pop().start if extends else tile, tile + 1))
        shards.sort(key=lambda shard: -sum(map(cost, shard)))
        if shards:
            with progress(name.capitalize(), "shards") as show:
                show(0, 0, "")
                for k, (shard, content) in enumerate(self._spread(partial(_shard, work), shards)):
                    file = f"results/{name}/{shard.start:07d}-{shard[-1]:07d}.parquet"
                    with self._run.writing(file) as path:
                        path.write_bytes(content)
                    show((k + 1) / len(shards), k + 1, "")
        return self._files(folder)

    def _files(self, folder: str) -> list[Path]:
        names = self._run.glob(f"{folder}/{'[0-9]' * 7}-{'[0-9]' * 7}.parquet")
        return [self._run.file(name) for name in names]


def tiles_of(file: Path) -> range:
    first, last = map(int, file.stem.split("-"))
    return range(first, last + 1)


def read_tiles(file: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    try:
        with pq.ParquetFile(file) as source:
            for group in range(source.num_row_groups):
                yield source.read_row_group(group, columns)
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"Can't read {file}: {error}. Delete it, and add --resume.") from None


def vectors(rows: NDArray[Any]) -> pa.Array:
    """`[rows, size]` as a column of lists."""
    flat = pa.array(np.ascontiguousarray(rows, np.float32).ravel())
    return pa.FixedSizeListArray.from_arrays(flat, rows.shape[1])


def matrix(column: pa.ChunkedArray) -> NDArray[np.float32]:
    return column.combine_chunks().flatten().to_numpy().reshape(-1, column.type.list_size)


def _shard(work: Callable[[int], pa.Table], tiles: range) -> bytes:
    """A Parquet file with a row group for each tile."""
    sink, first = pa.BufferOutputStream(), work(tiles[0])
    with pq.ParquetWriter(sink, first.schema, use_dictionary=False) as file:
        file.write_table(first)
        for tile in tiles[1:]:
            file.write_table(work(tile))
    return sink.getvalue().to_pybytes()
