"""What a training session needs of a method."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from rayexp.policies import RunPolicy


class Trainer(Protocol):
    """Built from a policy, the iterations already done, and the `state` saved with them."""

    policy: RunPolicy

    def iterate(self) -> dict[str, float]:
        """Update `policy` once; report the environment `steps` taken and the method's metrics."""

    def state(self) -> dict[str, Tensor]:
        """With the policy, all that is needed to go on as if training had never stopped."""

    @property
    def close(self) -> Callable[[], None]:
        """Ends the workers."""


def adam_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = optimizer.state_dict()["state"]
    return {f"{index}.{name}": value for index in state for name, value in state[index].items()}


def restore_adam(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
