"""A policy as an RLlib module."""

from copy import deepcopy
from functools import cached_property
from typing import Any, Self

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchDiagGaussian
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from rayexp.custom_models.policy import Policy


class Categorical:
    """What PPO's loss asks of a distribution. Torch's softmax is slow along a short last axis."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        return cls(logits)

    @cached_property
    def _log_chances(self) -> Tensor:
        return self._logits.movedim(-1, 0).log_softmax(0)

    def logp(self, actions: Tensor) -> Tensor:
        return self._log_chances.gather(0, actions[None])[0]

    def entropy(self) -> Tensor:
        return -(self._log_chances.exp() * self._log_chances).sum(0)


class PolicyModule(TorchRLModule, ValueFunctionAPI):
    """A copy of `model_config["policy"]`, which needs a critic. Batches are `[batch, time]`.

    RLlib copies a batch several times in each epoch. So a batch of frames holds only their row
    numbers in `frames`, where its loss mask is set.
    """

    frames: Tensor | None = None

    def setup(self) -> None:
        self.policy: Policy = deepcopy(self.model_config["policy"])
        self.action_dist_cls = Categorical if self.policy.log_std is None else TorchDiagGaussian

    def get_initial_state(self) -> dict[str, Tensor]:
        return {"flat": self.policy.initial_state(1)[0]}

    def distribution_inputs(self, readings: Tensor) -> Tensor:
        spread = self.policy.log_std
        return readings if spread is None else torch.cat([readings, spread.expand_as(readings)], -1)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        policy, state, seen = self.policy, batch[Columns.STATE_IN]["flat"], batch[Columns.OBS]
        if self.frames is None:
            readings, state = policy.scan(state, seen)
        else:
            played = batch[Columns.LOSS_MASK]
            features = policy.encoder(self.frames.index_select(0, seen[played]))
            inputs = features.new_zeros(*played.shape, features.shape[1])
            readings, state = policy.core.read(
                state, inputs.index_put([played], features), policy.head
            )
        return {
            Columns.ACTION_DIST_INPUTS: self.distribution_inputs(readings[..., :-1]),
            Columns.EMBEDDINGS: readings,
            Columns.STATE_OUT: {"flat": state},
        }

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        readings = self._forward(batch)[Columns.EMBEDDINGS] if embeddings is None else embeddings
        return readings[..., -1]
