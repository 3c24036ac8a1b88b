"""Ties a policy's weights so that it treats a task and its quarter-turns alike, up to a bias.

Hidden units come in groups of four, which a turn rotates. Weights that a turn maps onto each other
share one value. The policy stays an ordinary network, with a quarter of the values to learn.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from rayexp.custom_models.policy import Policy

TURNS = 4
_STILL_AXES = {
    # Tied, it would leave rounding to choose between equal logits wherever the view is symmetric.
    "head.bias": (0,),
    "core.mixer.conv1d.weight": (1, 2),
    "core.mixer.x_proj.weight": (0,),
    "core.mixer.dt_proj.weight": (1,),
    "core.mixer.A_log": (1,),
}


class Turn(NamedTuple):
    """For each entry after a quarter-turn of the task, the entry that it was before."""

    observation: Sequence[int]
    actions: Sequence[int]


class Tying:
    """Maps `size` free values to a policy's weights. With no `turn`, every weight is free."""

    def __init__(self, policy: Policy, turn: Turn | None) -> None:
        self._shapes = {name: weight.shape for name, weight in policy.named_parameters()}
        sizes = [shape.numel() for shape in self._shapes.values()]
        lowest = torch.arange(sum(sizes))
        if turn is not None:
            places = zip(self._shapes.items(), lowest.split(sizes), strict=True)
            image = parameters_to_vector(
                _turned(place.view(shape), name, name == policy.input_weight, turn)
                for (name, shape), place in places
            )
            for _ in range(TURNS - 1):
                lowest = torch.minimum(lowest, lowest[image])
        self._first, index = lowest.unique(return_inverse=True)
        self._index = dict(zip(self._shapes, index.split(sizes), strict=True))
        self.size = len(self._first)

    def read(self, policy: Policy) -> Tensor:
        """The free values, taken from the first weight of each tied set."""
        return parameters_to_vector(policy.parameters()).detach().cpu()[self._first]

    def weights(self, values: Tensor) -> dict[str, Tensor]:
        """From `[..., size]` values, the weights by name, with the same leading axes."""
        return {
            name: values.index_select(-1, self._index[name].to(values.device)).unflatten(-1, shape)
            for name, shape in self._shapes.items()
        }

    def share_gradients(self, policy: Policy) -> None:
        """From now on, sum gradients over each tied set, so that an optimiser keeps them tied."""
        for name, weight in policy.named_parameters():
            index = self._index[name].to(weight.device)

            def share(gradient: Tensor, index: Tensor = index) -> Tensor:
                sums = gradient.new_zeros(self.size).index_add_(0, index, gradient.flatten())
                return sums[index].view_as(gradient)

            weight.register_hook(share)


def _turned(values: Tensor, name: str, reads_observation: bool, turn: Turn) -> Tensor:
    for axis, length in enumerate(values.shape):
        if axis in _STILL_AXES.get(name, ()):
            continue
        if axis == 1 and reads_observation:
            order = torch.tensor(turn.observation)
        elif axis == 0 and name == "head.weight":
            order = torch.tensor([*turn.actions, *range(len(turn.actions), length)])
        else:
            order = torch.arange(length).view(-1, TURNS).roll(1, 1).flatten()
        values = values.index_select(axis, order)
    return values
