"""What a training session needs of a method."""

from collections.abc import Callable
from typing import Protocol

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
