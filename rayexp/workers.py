"""What can be known about workers without importing Ray."""

import os
import sys

from joblib import cpu_count

from rayexp.errors import InputError


def has_cluster() -> bool:
    """Whether the caller has started Ray, or named a cluster."""
    ray = sys.modules.get("ray")
    named = (os.environ.get("RAY_ADDRESS") or "local") != "local"
    return named or bool(ray and ray.is_initialized())


def check_workers(workers: int) -> None:
    """A private Ray would start any number of workers, and run out of memory."""
    if not has_cluster() and workers > (limit := max(2 * cpu_count(), 8)):
        raise InputError(
            f"workers={workers} is over this machine's limit of {limit}. "
            "Lower it, or set RAY_ADDRESS to a cluster."
        )
