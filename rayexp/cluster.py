"""Access to Ray: the caller's, the one at `RAY_ADDRESS`, or a private one on this machine."""

import gc
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any
from unittest.mock import patch

import psutil
import ray
import yaml
from joblib import cpu_count
from ray._private import ray_constants
from ray._private.node import Node
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.exceptions import AuthenticationError

from rayexp.addresses import check_reachable
from rayexp.capacity import Grant, Nodes, grant, launchable
from rayexp.errors import InputError
from rayexp.workers import Request

OBJECT_STORE_BYTES = 512 * 2**20
TOKEN_FIX = (
    "Put it in ~/.ray/auth_token, or in the file at RAY_AUTH_TOKEN_PATH; "
    "for a cluster without one, set RAY_AUTH_MODE=disabled."
)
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
def placed(request: Request) -> Iterator[Grant]:
    """Have Ray, and what `request` may have of it."""
    with _connection((request.count or 1) * request.cpus):
        yield grant(request, _live_nodes(), largest_nodes())


@contextmanager
def connected(cpus: int) -> Iterator[None]:
    """Have Ray, with at least `cpus` CPUs. A Ray that this starts, it also ends."""
    with placed(Request(cpus)) if cpus else _connection(0):
        yield


def largest_nodes() -> Nodes:
    """The nodes that the cluster has, or those that its autoscaler may give it."""
    if not is_autoscaler_v2():
        return _live_nodes()
    launched = Path("~/ray_bootstrap_config.yaml").expanduser()
    config = yaml.safe_load(launched.read_bytes()) if launched.exists() else {}
    # Only the head knows the limits. Elsewhere, Ray cancels a request that no node type fits.
    return launchable(config) if config else [({"CPU": 2**10, "GPU": 2**4}, 2**16)]


def _live_nodes() -> Nodes:
    return [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


@contextmanager
def _connection(cpus: int) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    before, started = set(psutil.Process().children(recursive=True)), set()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if (address := os.environ.get("RAY_ADDRESS") or "local") == "local":
            _start_private(max(cpus, cpu_count()))
        else:
            _join(address)
        started = set(psutil.Process().children()) - before
        if callable(on_sigterm) and current_thread() is main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces it with one that aborts
        yield
    finally:
        _shut_down(started)


def _join(address: str) -> None:
    if "://" in address:
        raise InputError(
            "RAY_ADDRESS is a URL. Put `rayexp submit --` before the command; or, on one of the "
            "cluster's nodes, set it to auto or to the head's HOST:PORT."
        )
    fix = "Start the cluster, or unset RAY_ADDRESS."
    if address != "auto":
        check_reachable("RAY_ADDRESS", address, fix)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError:
        raise InputError(f"The cluster at RAY_ADDRESS wants its token. {TOKEN_FIX}") from None
    except ConnectionError:
        raise InputError(f"RAY_ADDRESS={address} leads to no running Ray. {fix}") from None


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


def _kill_at_once(
    node: Any, kind: str, real: Any = Node._kill_process_type, **options: Any
) -> None:
    real(node, kind, **options | {"allow_graceful": False})


def _shut_down(started: set[psutil.Process]) -> None:
    """`ray.shutdown` returns while agents and workers are still alive, so end those too."""
    for process in list(started):
        with suppress(psutil.NoSuchProcess):
            started.update(process.children(recursive=True))
    with ExitStack() as stack:
        # Ray ends the program if another thread's collection frees one of its handles meanwhile.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        # Its processes hold nothing to save, and would take over a second to leave politely.
        stack.enter_context(patch.object(Node, "_kill_process_type", _kill_at_once))
        ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
