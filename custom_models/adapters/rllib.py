"""A stateful RLlib module, with the connectors that its env runner puts round it."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, MeanStdFilter
from ray.rllib.connectors.module_to_env import ModuleToEnvPipeline, NormalizeAndClipActions
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.numpy import SMALL_NUMBER
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rayexp.custom_models.adapters.plain import Episode, Outside, Standardized
from rayexp.custom_models.spaces import Spaces
from rayexp.custom_models.wrapped import OWN_TASK, WrappedCore
from rayexp.errors import InputError

_MODULES = "learner_group/learner/rl_module"
_CHANGE_NOTHING = (
    *("AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad"),
    *("AddStatesFromEpisodesToBatch", "BatchIndividualItems", "NumpyToTensor"),
)


class RllibPolicy(Outside):
    """From an algorithm's checkpoint, since a module alone doesn't say how it was fed."""

    def __init__(self, name: str, checkpoint: Path) -> None:
        modules = [path for path in checkpoint.glob(f"{_MODULES}/*") if path.is_dir()]
        if len(modules) != 1:
            raise InputError(
                f"{checkpoint} has {len(modules)} modules under {_MODULES}. Name the folder that "
                "a single-agent algorithm's save_to_path wrote."
            )
        self._module = RLModule.from_checkpoint(modules[0]).cpu()
        super().__init__(name, f"RLlib module {type(self._module).__name__}")
        if not self._module.is_stateful():
            raise InputError(f"{checkpoint} has no memory to analyse: its module isn't stateful.")
        runner = checkpoint / "env_runner"
        self._inward = EnvToModulePipeline.from_checkpoint(runner / "env_to_module_connector")
        self._outward = ModuleToEnvPipeline.from_checkpoint(runner / "module_to_env_connector")

    def core(self, spaces: Spaces) -> WrappedCore:
        flat, scale = False, nn.Identity()
        for connector in self._inward:
            if isinstance(connector, FlattenObservations) and isinstance(scale, nn.Identity):
                flat = True
            elif isinstance(connector, MeanStdFilter) and (flat or spaces.observations.shape):
                scale = _frozen(connector)
            elif (name := type(connector).__name__) not in _CHANGE_NOTHING:
                raise InputError(
                    f"rayexp can't stand in for RLlib's connector {name} here. Give it the module "
                    "inside a torch module whose step does that connector's work."
                )
        scaled = any(
            isinstance(c, NormalizeAndClipActions) and c.normalize_actions for c in self._outward
        )
        actor = _Actor(deepcopy(self._module), scale, spaces, scaled)
        return WrappedCore(actor, spaces.size, None if flat else spaces.nested, OWN_TASK)

    def episode(self, spaces: Spaces) -> Episode:
        episode = SingleAgentEpisode(
            observation_space=spaces.observations, action_space=spaces.actions
        )
        taken: dict[str, Any] = {}

        def act(observation: Any) -> Any:
            if taken:
                action = taken.pop(Columns.ACTIONS)
                episode.add_env_step(observation, action, 0.0, extra_model_outputs=dict(taken))
            else:
                episode.add_env_reset(observation)
            given = {"rl_module": self._module, "episodes": [episode], "explore": False}
            batch = self._inward(**given, shared_data=(shared := dict[str, Any]()))
            batch = self._module.forward_inference(batch)
            batch = self._outward(**given, batch=batch, shared_data=shared)
            taken.update({key: values[0] for key, values in batch.items()})
            return taken.pop(Columns.ACTIONS_FOR_ENV, taken[Columns.ACTIONS])

        return act


class _Actor(nn.Module):
    def __init__(self, module: Any, scale: nn.Module, spaces: Spaces, scaled: bool) -> None:
        super().__init__()
        self.module, self.scale, self._spaces, self._scaled = module, scale, spaces, scaled
        if hasattr(encoder := getattr(module, "encoder", None), "critic_encoder"):
            encoder.critic_encoder = _NoCritic()  # type: ignore[union-attr]

    def initial_state(self, batch: int) -> Any:
        like, first = next(self.parameters()), self.module.get_initial_state()
        return tree_map(lambda part: torch.stack([torch.as_tensor(part).to(like)] * batch), first)

    def forward(self, observation: Any, state: Any) -> tuple[Tensor, Any]:
        seen = tree_map(lambda part: part[:, None], self.scale(observation))
        # The stock `_forward_inference` only switches gradients off.
        stock = type(self.module)._forward_inference is TorchRLModule._forward_inference
        forward = self.module._forward if stock else self.module._forward_inference
        result = forward({Columns.OBS: seen, Columns.STATE_IN: state})
        readings, spaces = result[Columns.ACTION_DIST_INPUTS][:, 0], self._spaces
        if spaces.continuous:
            readings = readings[:, : spaces.action_count]
            if self._scaled:
                readings = (
                    readings.new_tensor(spaces.middle)
                    + readings.new_tensor(spaces.reach) * readings
                )
        return readings, result[Columns.STATE_OUT]


class _NoCritic(nn.Module):
    """A critic's own memory has no part in the agent's behaviour."""

    def get_initial_state(self) -> dict[str, Tensor]:
        return {}

    def forward(self, _: Any) -> dict[str, Any]:
        return {ENCODER_OUT: None, Columns.STATE_OUT: {}}


def _frozen(connector: Any) -> Any:
    connector._update_stats = False
    (known,) = connector._filters.values()
    mean, spread = known.running_stats.mean, known.running_stats.std + SMALL_NUMBER
    return Standardized(mean * known.demean, spread**known.destd, known.clip or np.inf)
