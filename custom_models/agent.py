"""A policy with its weights frozen and laid out for stepping many trials quickly."""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from itertools import starmap
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_map

from rayexp.custom_models.cores import CellCore
from rayexp.custom_models.kernels.mamba_step import mamba_layers, mamba_step_kernel
from rayexp.custom_models.kernels.step import fixed_point_layer, float_layer, step_kernel
from rayexp.custom_models.mamba import MambaCore
from rayexp.custom_models.policy import Policy
from rayexp.custom_models.vision import FRAME_SIZE, FrameEncoder, Sight


class Agent:
    """Steps trials under `policy`'s weights, or under each member of a `population`.

    A population maps the policy's parameter names to tensors with a leading member axis; the
    trials are then grouped by member, in equal numbers. `fixed_point` rounds a cell's recurrent
    product to 8-bit integers, which moves a step by up to 0.01: use it for search, not analysis.
    """

    def __init__(
        self,
        policy: Policy,
        population: Mapping[str, Tensor] | None = None,
        *,
        fixed_point: bool = False,
    ) -> None:
        self._sights = _sights(policy, population)
        # A copy, since `functional_call` swaps a module's weights while other threads use it.
        self.policy = policy = (
            policy.on_features() if self._sights else deepcopy(policy).requires_grad_(False)
        )
        self._own_weights = population is None
        own = {name: weight.data[None] for name, weight in policy.named_parameters()}
        self._weights = weights = {name: (population or own)[name] for name in own}
        self._kernel = None
        if not policy.core.compiles:
            return
        encoding = [weights[name] for name in own if name.startswith("encoder.")]
        encoder = float_layer(*encoding) if encoding else None
        if isinstance(policy.core, MambaCore):
            self._kernel, self._layers = mamba_step_kernel(), (encoder, *mamba_layers(weights))
        elif isinstance(policy.core, CellCore):
            recurrent_layer = fixed_point_layer if fixed_point else float_layer
            self._kernel = step_kernel(policy.core.name, fixed_point)
            self._layers = (
                encoder,
                float_layer(weights["core.weight_ih"], weights["core.bias_ih"]),
                recurrent_layer(weights["core.weight_hh"], weights["core.bias_hh"]),
                weights["head.weight"].contiguous().numpy(),
                weights["head.bias"].contiguous().numpy(),
            )

    def step(
        self, state: Tensor, observation: NDArray[Any], active: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Advance the `active` rows of `state` in place, and return their readings."""
        if self._sights:
            observation = self._features(observation, active)
        if self._kernel is None:
            return self._torch_step(state, observation, active)
        readings = np.zeros((len(state), self.policy.head.out_features), np.float32)
        self._kernel(observation, state.numpy(), active, *self._layers, readings)
        return readings

    def _features(self, frames: NDArray[Any], active: NDArray[np.bool_]) -> NDArray[np.float32]:
        size = self._sights[0].size + frames.shape[1] - FRAME_SIZE
        features, trials = np.zeros((len(frames), size), "f"), len(frames) // len(self._sights)
        for member, sight in enumerate(self._sights):
            if (rows := member * trials + np.flatnonzero(active[member * trials :][:trials])).size:
                features[rows] = sight(frames[rows])
        return features

    def _torch_step(
        self, state: Tensor, observation: NDArray[np.float32], active: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        inputs = torch.from_numpy(observation).to(state.device).to(state.dtype)
        members = len(self._weights["head.bias"])
        if self._own_weights:
            rows = slice(None) if active.all() else torch.from_numpy(np.flatnonzero(active))
            outputs = state.new_zeros(len(state), self.policy.head.out_features)
            if active.any():
                outputs[rows], state[rows] = self.policy(state[rows], inputs[rows])
            return outputs.float().cpu().numpy()
        grouped = state.unflatten(0, (members, -1)), inputs.unflatten(0, (members, -1))
        call = partial(functional_call, self.policy)
        if self.policy.core.vectorises:
            outputs, new = (tensor.flatten(0, 1) for tensor in vmap(call)(self._weights, grouped))
        else:
            each = (tree_map(itemgetter(k), (self._weights, grouped)) for k in range(members))
            outputs, new = map(torch.cat, zip(*starmap(call, each), strict=True))
        moving = torch.from_numpy(active).to(state.device)[:, None]
        torch.where(moving, new, state, out=state)
        return outputs.float().cpu().numpy()


def _sights(policy: Policy, population: Mapping[str, Tensor] | None) -> list[Sight]:
    """One for each member, if the policy sees frames. On a GPU, members look in one batch."""
    if not isinstance(encoder := policy.encoder, FrameEncoder):
        return []
    if population is None:
        return [Sight(encoder)]
    if policy.head.weight.is_cuda:
        return []
    names = list(encoder.state_dict())
    members = zip(*(population[f"encoder.{name}"] for name in names), strict=True)
    return [Sight(encoder, dict(zip(names, weights, strict=True))) for weights in members]
