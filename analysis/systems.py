"""The two kinds of trajectory that are searched for cycles: driven, and in closed loop."""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rayexp.custom_models.loop import Flags, Integers, Loop, Step

StepFunction = Callable[..., Tensor]

JACOBIAN_VALUES = 2**22  # in memory at a time


class System(Protocol):
    """A batch of deterministic trajectories, each with a real `state` and a discrete `context`.

    In a cycle, the context's `exact` columns repeat. A state that is `cleared` has been reset.
    """

    exact: slice

    @property
    def cleared(self) -> Tensor | float: ...

    @property
    def state(self) -> Tensor: ...

    @property
    def context(self) -> Integers: ...

    def restore(self, state: Tensor, context: Integers) -> None: ...

    def step(self, active: Flags) -> object: ...


class Driven:
    """`step(state, input)` under a periodic drive, or none. The context is the drive's phase."""

    exact = slice(None)
    cleared: Tensor | float = 0.0

    def __init__(self, step: StepFunction, state: Tensor, inputs: Tensor | None) -> None:
        self._step, self._inputs = step, inputs
        self.restore(state, np.zeros((len(state), 1), np.int64))

    def restore(self, state: Tensor, context: Integers) -> None:
        self.state, self.context = state.clone(), context.copy()

    def step(self, active: Flags) -> None:
        drive = None if self._inputs is None else self._inputs[torch.from_numpy(self.context[:, 0])]
        new = self._step(self.state.clone(), drive)
        if not active.all():
            new = torch.where(torch.from_numpy(active).to(new.device)[:, None], new, self.state)
        self.state = new
        if self._inputs is not None:
            self.context = (self.context + active[:, None]) % len(self._inputs)


def driven_step(step: StepFunction, drive: Tensor | None, state: Tensor) -> Tensor:
    return step(state, drive)


def in_double(advance: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
    """`state` in double precision, if `advance` accepts that."""
    with suppress(RuntimeError):
        if advance(state.double().clone()).dtype == torch.float64:
            return state.double()
    return state


@torch.enable_grad()
def pulled_back(advance: Callable[[Tensor], Tensor], states: Tensor, rows: Tensor) -> Tensor:
    """Each state's `[count, size]` `rows` times the Jacobian of `advance` there."""
    states = states.detach().requires_grad_()
    (pulled,) = torch.autograd.grad(
        advance(states.clone()), states, rows.transpose(0, 1), is_grads_batched=True
    )
    return pulled.transpose(0, 1)


def jacobians(advance: StepFunction, states: Tensor) -> Tensor:
    """`[states, size, size]`."""
    count, size = states.shape
    return pulled_back(advance, states, torch.eye(size).to(states).expand(count, -1, -1))


def checked_start(
    state: Tensor | ArrayLike, inputs: Tensor | ArrayLike | None
) -> tuple[Tensor, Tensor | None]:
    """A user's starting state as `[1, size]`, and their drive."""
    start = torch.atleast_2d(torch.as_tensor(state))
    start = start if start.is_floating_point() else start.float()
    drive = None if inputs is None else torch.as_tensor(inputs)
    if start.ndim > 2 or len(start) != 1 or not start.numel():
        raise ValueError(f"state must be [size] or [1, size], not {list(start.shape)}.")
    if drive is not None and not (drive.ndim and len(drive)):
        raise ValueError("inputs must be [period, ...], with at least one step.")
    return start, drive


class ClosedLoop:
    """An agent in its environment. The context is the environment's snapshot."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.exact, self.cleared = loop, loop.env.exact, loop.initial

    @property
    def state(self) -> Tensor:
        return self.loop.state

    @property
    def context(self) -> Integers:
        return self.loop.env.snapshot()

    def restore(self, state: Tensor, context: Integers) -> None:
        self.loop.state = state.clone()
        self.loop.env.restore(context)

    def step(self, active: Flags) -> Step:
        self.loop.active = active
        return self.loop.step()
