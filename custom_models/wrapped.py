"""Any torch module with a step function as a core, whatever the nesting of its state."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from rayexp.custom_models.cores import Core
from rayexp.errors import InputError

CONTRACT = (
    "Its step method, or else its forward, must take (inputs, state) for a batch and return "
    "(outputs, state), with gradients and in double precision too. The first state is its "
    "initial_state(batch), or else None."
)
OWN_TASK = "Give it the environment that it was trained on, with the same wrappers."


class _Double(TorchFunctionMode):
    """Libraries call `.float()` on their inputs, which would undo a module's `.double()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))


class WrappedCore(Core):
    """The flat state has each tensor of the module's in turn. `arrange` turns rows into inputs."""

    compiles = False

    def __init__(
        self,
        module: nn.Module,
        input_size: int,
        arrange: Callable[[Tensor], Any] | None = None,
        advice: str = CONTRACT,
    ) -> None:
        super().__init__()
        self.module, self._arrange = module.eval(), arrange
        try:
            with torch.no_grad():
                self._measure(input_size)
            with torch.enable_grad():
                state = (precise := deepcopy(self).double()).initial(1).requires_grad_()
                new = precise(state.clone(), state.new_zeros(1, input_size))[1]
                torch.autograd.grad(new.sum(), state)
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise InputError(f"Can't step the module: {error}. {advice}") from error
        self.vectorises = not arrange and self._can_vectorise(input_size)

    def _can_vectorise(self, input_size: int) -> bool:
        """Torch's own recurrent layers can't, or warn that they loop."""
        state = self.initial(1).expand(2, 1, -1)
        try:
            with warnings.catch_warnings(action="error"):
                torch.vmap(self)(state, state.new_zeros(2, 1, input_size))
        except RuntimeError, Warning:
            return False
        return True

    def train(self, mode: bool = True) -> Self:
        """Dropout and batch statistics stay off, so that a step depends on its own row alone."""
        return self

    def initial(self, batch: int) -> Tensor:
        if not hasattr(self.module, "initial_state"):
            return super().initial(batch)
        return self._flat(self.first(batch)).detach().to(next(self.parameters()))

    def first(self, batch: int) -> Any:
        """The module's own first state."""
        return getattr(self.module, "initial_state", lambda _: None)(batch)

    def step(self, inputs: Tensor, nested: Any) -> tuple[Tensor, Any]:
        """On the module's own state."""
        step = getattr(self.module, "step", self.module)
        with _Double() if inputs.dtype == torch.float64 else nullcontext():
            result = step(self._arrange(inputs) if self._arrange else inputs, nested)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("it doesn't return a pair")
        return result[0].reshape(len(inputs), -1), result[1]

    def forward(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(state.split(self._sizes, 1), self._shapes, self._axes, strict=True)
        leaves = [p.reshape(-1, *shape).movedim(0, axis).contiguous() for p, shape, axis in parts]
        output, nested = self.step(inputs, tree_unflatten(leaves, self._nesting))
        return output, self._flat(nested)

    def _flat(self, nested: Any) -> Tensor:
        """Keys may come in another order from `initial_state` than from a step."""
        leaves = zip(self._nesting.flatten_up_to(nested), self._axes, self._sizes, strict=True)
        return torch.cat([leaf.movedim(axis, 0).reshape(-1, n) for leaf, axis, n in leaves], 1)

    def _measure(self, input_size: int) -> None:
        """A tensor's batch axis is the one whose length follows the batch's."""
        (output, two), (_, three) = (
            self.step(torch.zeros(batch, input_size), self.first(batch)) for batch in (2, 3)
        )
        leaves, self._nesting = tree_flatten(two)
        self._axes, self._shapes = [], []
        for leaf, other in zip(leaves, tree_leaves(three), strict=True):
            axes = [k for k, length in enumerate(leaf.shape) if length != other.shape[k]]
            if len(axes) != 1 or not leaf.is_floating_point():
                raise ValueError("each tensor of its state must be of floats, with one batch axis")
            self._axes.append(axes[0])
            self._shapes.append(leaf.movedim(axes[0], 0).shape[1:])
        self._sizes = [shape.numel() for shape in self._shapes]
        self.output_size, self.state_size = output.shape[1], sum(self._sizes)
        self.memory = slice(0, self.state_size)
        if not self.state_size or next(self.parameters(), None) is None:
            raise ValueError("it needs a state and weights")
