"""How many workers a cluster has room for, now and at its largest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rayexp.errors import InputError
from rayexp.workers import Request

Nodes = Sequence[tuple[Mapping[str, float], int]]  # the resources of a kind of node, and how many


@dataclass(frozen=True)
class Grant:
    """`count` workers, each with these resources."""

    count: int
    cpus: int = 1
    gpus: float = 0

    def room(self, nodes: Nodes) -> int:
        each = (("CPU", self.cpus), ("GPU", self.gpus))
        return sum(
            count * min(int(has.get(name, 0)) * int(1 / size + 1e-9) for name, size in each if size)
            for has, count in nodes
        )


def grant(request: Request, now: Nodes, largest: Nodes) -> Grant:
    """Refuses what even the `largest` cluster couldn't hold."""
    gpus, every = 0.0, Grant(1, 0, 1).room(largest)
    if request.cuda:
        if not every:
            raise InputError("device=cuda, but the Ray cluster has no GPU. Use device=cpu.")
        # Ray counts in ten-thousandths.
        gpus = request.gpus or 10**4 // math.ceil((request.count or 1) / every) / 10**4
    one = Grant(1, request.cpus, gpus)
    count = request.count or max(one.room(now), 1)
    if count > (room := one.room(largest)):
        sizes = [f"{size:g} {name}" for name, size in (("CPU", one.cpus), ("GPU", gpus)) if size]
        raise InputError(
            f"{request.key}={count}, but the Ray cluster has room for at most {room}, with "
            f"{' and '.join(sizes)} each. Lower it{', or gpus_per_worker' if request.gpus else ''}."
        )
    return Grant(count, request.cpus, gpus)


def launchable(config: Mapping[str, Any]) -> Nodes:
    """The most nodes that a config of Ray's cluster launcher allows."""
    return [
        (kind.get("resources", {}), kind.get("max_workers", 0) + (name == config["head_node_type"]))
        for name, kind in config["available_node_types"].items()
    ]
