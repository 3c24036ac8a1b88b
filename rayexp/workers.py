"""What can be known about workers without importing Ray."""

import os
import sys
from dataclasses import dataclass

from joblib import cpu_count

from rayexp.config import Shared, TrainConfig
from rayexp.errors import InputError


@dataclass(frozen=True)
class Request:
    """For `count` workers, or for as many as fit now. `key` is the setting that asks.

    With `cuda`, each gets the share `gpus` of a GPU, or else an even share of the cluster's.
    """

    count: int | None
    cuda: bool = False
    gpus: float | None = None
    cpus: int = 1
    key: str = "workers"

    @classmethod
    def of(cls, config: Shared) -> "Request":
        return cls(config.workers, config.device == "cuda", config.gpus_per_worker)


def learner_request(config: TrainConfig) -> Request:
    """PPO's learners. With a count of 0, the only one is in the command's own process."""
    cuda, count = config.device == "cuda", config.ppo.learners
    remote = count > 1 or (cuda and config.workers != 0)
    return Request(count * remote, cuda, config.gpus_per_worker, int(not cuda), "ppo.learners")


def training_requests(config: TrainConfig) -> list[Request]:
    if config.method == "es":
        return [Request.of(config)]
    learners = learner_request(config)
    if config.workers and learners.count and learners.cpus:
        return [Request(config.workers + learners.count, key="workers + ppo.learners")]
    return [learners, Request(config.workers)]


def has_cluster() -> bool:
    """Whether the caller has started Ray, or named a cluster."""
    ray = sys.modules.get("ray")
    named = (os.environ.get("RAY_ADDRESS") or "local") != "local"
    return named or bool(ray and ray.is_initialized())


def check_workers(request: Request) -> None:
    """A private Ray would start any number of workers, and run out of memory."""
    if (request.count or 0) > (limit := max(2 * cpu_count(), 8)):
        raise InputError(
            f"{request.key}={request.count} is over this machine's limit of {limit}. "
            "Lower it, or set RAY_ADDRESS to a cluster."
        )
