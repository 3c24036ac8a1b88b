"""Access to Ray: the caller's, the one at `RAY_ADDRESS`, or a private one on this machine."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import current_thread, main_thread
from unittest.mock import patch

import psutil
import ray
from joblib import cpu_count
from ray._private import ray_constants
from ray._private.node import Node

from rayexp.errors import InputError

OBJECT_STORE_BYTES = 512 * 2**20
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    # Despite its name, this keeps Linux nodes on loopback too, and stops their address lookup.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Nothing would read the record of each task, which grows with every iteration.
    "RAY_task_events_report_interval_ms": "0",
    # At Ray's default of 15, any other busy process all but stops the workers.
    "RAY_worker_niceness": "0",
}


@contextmanager
def connected(cpus: int) -> Iterator[None]:
    """Have Ray, with at least `cpus` CPUs. A Ray that this starts, it also ends."""
    if ray.is_initialized():
        _check_cpus(cpus)
        yield
        return
    before, started = set(psutil.Process().children(recursive=True)), set()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if (address := os.environ.get("RAY_ADDRESS") or "local") == "local":
            _start_private(max(cpus, cpu_count()))
        else:
            ray.init(address, logging_level=logging.ERROR)
        started = set(psutil.Process().children()) - before
        if callable(on_sigterm) and current_thread() is main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces it with one that aborts
        _check_cpus(cpus)
        yield
    finally:
        _shut_down(started)


def _start_private(cpus: int) -> None:
    # The dashboard asks cloud metadata servers where it runs, even when it is switched off.
    with (
        patch.dict(os.environ, _ENVIRONMENT),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        patch.object(Node, "start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def _shut_down(started: set[psutil.Process]) -> None:
    """`ray.shutdown` returns while agents and workers are still alive, so end those too."""
    for process in list(started):
        with suppress(psutil.NoSuchProcess):
            started.update(process.children(recursive=True))
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _check_cpus(cpus: int) -> None:
    if cpus > (available := ray.cluster_resources().get("CPU", 0)):
        raise InputError(f"workers={cpus}, but the Ray cluster has {available:g} CPUs. Lower it.")
