"""sb3-contrib's RecurrentPPO. The state is the actor's LSTM's; the critic's plays no part."""

import pickle
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from rayexp.custom_models.adapters.plain import Episode, Outside, Standardized
from rayexp.custom_models.spaces import Spaces
from rayexp.custom_models.wrapped import OWN_TASK, WrappedCore
from rayexp.errors import InputError


class Sb3Policy(Outside):
    def __init__(self, name: str, model: Any, normalizer: Any) -> None:
        super().__init__(name, "sb3-contrib RecurrentPPO")
        model = RecurrentPPO.load(model, device="cpu") if isinstance(model, Path) else model
        if isinstance(normalizer, Path):
            normalizer = pickle.loads(normalizer.read_bytes())
        normalizer = normalizer or model.get_vec_normalize_env()
        if normalizer is None and model._last_original_obs is not None:
            raise InputError(
                f"{name} was trained with VecNormalize. Name the file that its save method wrote: "
                "--normalizer FILE, or normalizer= in Python."
            )
        if not isinstance(normalizer, VecNormalize | None):
            raise InputError(
                f"The normalizer is a {type(normalizer).__name__}, not a VecNormalize."
            )
        self._policy, self._normalizer = model.policy, normalizer

    def core(self, spaces: Spaces) -> WrappedCore:
        return WrappedCore(
            _Actor(self._policy, self._normalizer), spaces.size, spaces.nested, OWN_TASK
        )

    def episode(self, spaces: Spaces) -> Episode:
        state = None

        def act(observation: Any) -> Any:
            nonlocal state
            if self._normalizer:
                observation = self._normalizer.normalize_obs(observation)
            action, state = self._policy.predict(observation, state, deterministic=True)
            return action

        return act


class _Actor(nn.Module):
    def __init__(self, policy: Any, normalizer: Any) -> None:
        super().__init__()
        parts = policy.pi_features_extractor, policy.lstm_actor, policy.mlp_extractor.policy_net
        self.features, self.lstm, self.layers, self.head = (
            deepcopy(part).cpu() for part in (*parts, policy.action_net)
        )
        self._space, self._images = policy.observation_space, policy.normalize_images
        self._bounds = (
            (policy.action_space.low, policy.action_space.high) if policy.squash_output else None
        )
        self._scales = {}
        if normalizer and normalizer.norm_obs:
            known = normalizer.obs_rms
            for key, moments in (known if isinstance(known, dict) else {None: known}).items():
                spread = np.sqrt(moments.var + normalizer.epsilon)
                self._scales[key] = Standardized(moments.mean, spread, normalizer.clip_obs)

    def forward(self, observation: Any, state: Any) -> tuple[Tensor, Any]:
        if isinstance(self._space, Dict):
            seen = {
                key: self._seen(observation[key], part, key) for key, part in self._space.items()
            }
        else:
            seen = self._seen(observation, self._space, None)
        features = self.features(preprocess_obs(seen, self._space, self._images))
        latent, state = self.lstm(features[None], state)
        actions = self.head(self.layers(latent[0]))
        if self._bounds:
            low, high = map(actions.new_tensor, self._bounds)
            actions = torch.lerp(low, high, (actions.tanh() + 1) / 2)
        return actions, state

    def _seen(self, values: Tensor, space: Any, key: str | None) -> Any:
        """Pictures may have been turned channels first, before or after the normaliser."""
        if (scale := self._scales.get(key)) and values.shape[1:] == scale.shape:
            values, scale = scale(values), None
        if values.ndim == 4 and values.shape[1:] != space.shape:
            values = values.permute(0, 3, 1, 2)
        return scale(values) if scale else values
