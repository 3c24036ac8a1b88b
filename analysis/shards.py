"""Runs independent shards of work on Ray Data, and streams their results back as they finish."""

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from ray.data import DataContext, TaskPoolStrategy, from_items

from rayexp.errors import InputError


def on_ray_data(
    work: Callable[[range], bytes], shards: list[range], *, workers: int | None, gpus: float = 0
) -> Iterator[tuple[range, bytes]]:
    """`work(shard)` for each shard, on up to `workers` CPUs, each with `gpus` of a GPU.

    Results come back through Ray, so the workers need no shared disk.
    """
    # Otherwise Ray Data records each dataset for Ray's makers, and looks for a Prometheus server.
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")
    workers = workers and min(workers, len(shards))
    options = {"num_cpus": 1, "num_gpus": gpus or None, "compute": TaskPoolStrategy(size=workers)}

    def run(row: dict[str, Any]) -> dict[str, Any]:
        try:
            return row | {"result": work(range(row["start"], row["stop"])), "refusal": ""}
        except InputError as error:  # Ray Data would bury it in tracebacks
            return row | {"result": b"", "refusal": str(error)}

    rows = [{"start": shard.start, "stop": shard.stop} for shard in shards]
    dataset = from_items(rows, override_num_blocks=len(rows))
    context: DataContext = dataset.context
    # Reserving CPUs for later stages, of which there are none, would leave a third of them idle.
    context.op_resource_reservation_enabled = False
    context.enable_progress_bars = context.print_on_execution_start = False
    log = logging.getLogger("ray.data")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        results = dataset.map(run, **options)
        for block in results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for row in block.to_pylist():
                if row["refusal"]:
                    raise InputError(row["refusal"])
                yield range(row["start"], row["stop"]), row["result"]
    finally:
        log.setLevel(level)
