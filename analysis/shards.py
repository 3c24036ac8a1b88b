"""Runs independent shards of work on Ray Data, and streams their results back as they finish."""

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.data import DataContext, TaskPoolStrategy, from_items

from rayexp.errors import InputError


def on_ray_data(
    work: Callable[[range], bytes], shards: list[range], *, workers: int | None, gpu: bool
) -> Iterator[tuple[range, bytes]]:
    """`work(shard)` for each shard, on up to `workers` CPUs. With `gpu`, they share the GPUs.

    Results come back through Ray, so the workers need no shared disk.
    """
    # Otherwise Ray Data records each dataset for Ray's makers, and looks for a Prometheus server.
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")
    resources = ray.cluster_resources()
    workers = workers and min(workers, len(shards))
    at_once = workers or int(resources["CPU"])
    options: dict[str, Any] = {"num_cpus": 1, "compute": TaskPoolStrategy(size=workers)}
    if gpu:
        if not resources.get("GPU"):
            raise InputError("device=cuda, but the Ray cluster has no GPU. Use device=cpu.")
        options["num_gpus"] = 1 / -(-at_once // int(resources["GPU"]))

    def run(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"result": work(range(row["start"], row["stop"]))}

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
                yield range(row["start"], row["stop"]), row["result"]
    finally:
        log.setLevel(level)
