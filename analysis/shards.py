"""Runs independent shards of work on Ray Data, and streams their results back as they finish."""

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import ray
from ray.data import DataContext, TaskPoolStrategy, from_items
from ray.data._internal.execution import streaming_executor_state

from rayexp.errors import InputError
from rayexp.quiet import quiet


class _Prompt:
    """Stands in for `ray` in Ray Data's scheduler, which waits 0.1 s for all its tasks at a time.

    That leaves a worker idle after each shard. This wakes it when any task has news.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(ray, name)

    def wait(self, tasks: list[Any], num_returns: int, timeout: float, **options: Any) -> Any:
        ray.wait(tasks, timeout=timeout, **options)
        return ray.wait(tasks, num_returns=num_returns, timeout=0, **options)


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
    with (
        quiet(logging.getLogger("ray.data")),
        patch.object(streaming_executor_state, "ray", _Prompt()),
    ):
        results = dataset.map(run, **options)
        for block in results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for row in block.to_pylist():
                if row["refusal"]:
                    raise InputError(row["refusal"])
                yield range(row["start"], row["stop"]), row["result"]
