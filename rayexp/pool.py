"""Ray actors that hold nothing between calls, so that any of them can do a dead one's work."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice, pairwise
from typing import Any

import ray
import torch
from ray.exceptions import ActorUnschedulableError, RayError, RayTaskError

from rayexp.capacity import Grant
from rayexp.cluster import largest_nodes
from rayexp.custom_models.kernels import threads
from rayexp.errors import InputError, WorkerError

ATTEMPTS = 5
DIRECT = 16  # a call costs its sender 0.3 ms, so more actors than this are called in teams
_START_SECONDS = 60  # the longest wait for all workers, before work begins on those that are up

log = logging.getLogger(__name__)


def use_one_core() -> None:
    """For a worker, which shares its node with others."""
    threads.THREADS = 1
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"


def check_gpu() -> None:
    """That a worker can use the GPU that Ray gave it, if any."""
    if ray.is_initialized() and ray.get_gpu_ids() and not torch.cuda.is_available():
        node = ray.get_runtime_context().get_node_id()
        raise InputError(
            f"Ray's node {node[:12]} offers a GPU, but torch finds none there. "
            "Install a driver and a CUDA build of torch on it, or use device=cpu."
        )


class Worker:
    """Builds its object in a call, so that an error comes back as it was raised."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def start(self, kind: type, *arguments: Any) -> None:
        if "CPU" in ray.get_runtime_context().get_assigned_resources():
            use_one_core()
        check_gpu()
        self._object = kind(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._object, method)(*arguments)

    def lead(self, others: list[Any]) -> None:
        self._others = others

    def relay(self, method: str, shares: list[range], *arguments: Any) -> list[tuple[bool, Any]]:
        """Do the first share, and hand the rest to those that it leads."""
        rest = zip(self._others, shares[1:], strict=False)
        calls = [other.call.remote(method, share, *arguments) for other, share in rest]
        return [(True, self.call(method, shares[0], *arguments)), *map(_outcome, calls)]


_WORKER = ray.remote(Worker)


def launch(granted: Grant, kind: type, *arguments: Any) -> tuple[Any, Any]:
    """An actor for `kind(*arguments)`, and the reference that tells when it is ready."""
    options = {"num_cpus": granted.cpus, "num_gpus": granted.gpus}
    actor = _WORKER.options(**options).remote(kind.__name__)
    return actor, actor.start.remote(kind, *arguments)


@contextmanager
def own_errors() -> Iterator[None]:
    """What a worker raised for the user to put right is raised as it was."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, InputError | WorkerError | FloatingPointError):
            raise error.cause from None
        raise
    except ActorUnschedulableError:
        raise InputError("No node that the cluster can add has room for a worker.") from None


class Pool:
    """Work goes to the actors that are up. One that dies is replaced as soon as there is room."""

    def __init__(self, granted: Grant, kind: type, *arguments: Any) -> None:
        self._granted, self._recipe = granted, (kind, *arguments)
        self._ready: list[Any] = []
        self._teams: list[list[Any]] = []
        self._starting: dict[Any, Any] = {}
        self._failed_starts = 0
        self._awaited = min(granted.count, granted.room([(ray.available_resources(), 1)]))
        for _ in range(granted.count):
            self._add()

    def map(self, method: str, units: int, *arguments: Any) -> list[Any]:
        """Share out `range(units)`, and call `method(share, *arguments)` for each, in order."""
        results, left = {}, [range(units)]
        for _ in range(ATTEMPTS):
            teams, count = self._up(), len(self._ready)
            shares = [share for whole in left for share in _split(whole, -(-count // len(left)))]
            waiting, calls = iter(shares), []
            for team in cycle(teams):
                if not (given := list(islice(waiting, len(team)))):
                    break
                calls.append((team, given, team[0].relay.remote(method, given, *arguments)))
            left = []
            for team, given, call in calls:
                survived, outcomes = _outcome(call)
                if not survived:
                    left += given
                    self._replace(team[0])
                for actor, share, (alive, result) in zip(team, given, outcomes or (), strict=False):
                    if alive:
                        results[share.start] = result
                    else:
                        left.append(share)
                        self._replace(actor)
            if not left:
                return [results[first] for first in sorted(results)]
        raise _keep_dying()

    def close(self) -> None:
        for actor in *self._ready, *self._starting.values():
            ray.kill(actor)

    def _add(self) -> None:
        actor, started = launch(self._granted, *self._recipe)
        self._starting[started] = actor

    def _replace(self, actor: Any) -> None:
        if actor in self._ready:
            log.warning("A worker was lost. Its work is repeated, and it is replaced.")
            self._ready.remove(actor)
            self._teams = []
            ray.kill(actor)
            self._add()

    def _up(self) -> list[list[Any]]:
        """The actors that are ready, in teams with their leaders first."""
        if self._awaited:
            ray.wait(list(self._starting), num_returns=self._awaited, timeout=_START_SECONDS)
            self._awaited = 0
        self._admit()
        while not self._ready:
            if not ray.wait(list(self._starting), timeout=30)[0]:
                if not self._granted.room(largest_nodes()):
                    raise WorkerError("No node is left for a worker. Add one, then add --resume.")
                log.info("Waiting for the cluster to have room for a worker.")
            self._admit()
        if not self._teams:
            ready = self._ready
            size = math.ceil(math.sqrt(len(ready))) if len(ready) > DIRECT else 1
            self._teams = [ready[first : first + size] for first in range(0, len(ready), size)]
            for leader, *others in self._teams:
                leader.lead.remote(others)
        return self._teams

    def _admit(self) -> None:
        waiting = list(self._starting)
        for started in waiting and ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]:
            survived = _outcome(started)[0]
            actor = self._starting.pop(started)
            if survived:
                self._ready.append(actor)
                self._teams, self._failed_starts = [], 0
                continue
            self._failed_starts += 1
            if self._failed_starts >= ATTEMPTS * self._granted.count:
                raise _keep_dying()
            self._add()


def _outcome(call: Any) -> tuple[bool, Any]:
    """Whether the worker survived the call, and its result."""
    try:
        with own_errors():
            return True, ray.get(call)
    except RayTaskError:
        raise
    except RayError:
        return False, None


def _keep_dying() -> WorkerError:
    return WorkerError(
        f"Workers died {ATTEMPTS} times in a row. Check their memory, and that they can import "
        "rayexp. Then add --resume."
    )


def _split(whole: range, parts: int) -> list[range]:
    cuts = (len(whole) * k // parts for k in range(parts + 1))
    return [whole[first:end] for first, end in pairwise(cuts) if end > first]
