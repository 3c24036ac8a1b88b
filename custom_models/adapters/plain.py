"""What every adapter provides, and the one for a plain torch module."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from rayexp.custom_models.spaces import Spaces
from rayexp.custom_models.wrapped import WrappedCore

Episode = Callable[[Any], Any]  # gives the best action for each observation in turn


class Outside:
    """A policy that `rayexp.evaluate` and `rayexp.analyze` take, with an environment."""

    def __init__(self, name: str, kind: str) -> None:
        self.name, self.kind = name, kind

    def core(self, spaces: Spaces) -> WrappedCore:
        """Its outputs are logits, or continuous actions in the environment's own units."""
        raise NotImplementedError

    def episode(self, spaces: Spaces) -> Episode:
        """The original, as its own library plays it."""
        raise NotImplementedError


class TorchPolicy(Outside):
    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, f"torch module {type(module).__name__}")
        self._module = deepcopy(module).cpu().float()

    def core(self, spaces: Spaces) -> WrappedCore:
        return WrappedCore(deepcopy(self._module), spaces.size, spaces.nested)

    def episode(self, spaces: Spaces) -> Episode:
        core = self.core(spaces)
        state = core.first(1)

        def act(observation: Any) -> Any:
            nonlocal state
            output, state = core.step(torch.from_numpy(spaces.flat(observation))[None], state)
            return output[0].numpy() if spaces.continuous else spaces.native([output.argmax()])[0]

        return act


class Standardized(nn.Module):
    """A library's observation normaliser, frozen. It works in double precision, as theirs do."""

    def __init__(self, mean: Any, spread: Any, clip: float) -> None:
        super().__init__()
        self._mean, self._spread = (torch.tensor(part).double() for part in (mean, spread))
        self._clip, self.shape = clip, self._mean.shape

    def forward(self, values: Tensor) -> Tensor:
        scaled = (values - self._mean.to(values.device)) / self._spread.to(values.device)
        return scaled.clamp(-self._clip, self._clip).to(values.dtype)
