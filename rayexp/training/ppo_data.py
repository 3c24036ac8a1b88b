"""Stands in for RLlib's sampling and batching, which handle one step of one episode at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import ray
import torch
from gymnasium.spaces import Box, Discrete
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rayexp.custom_models.kernels import threads
from rayexp.policies import make_env
from rayexp.pool import Pool
from rayexp.training.rollouts import Rollout, collect

_THREAD_TRIALS, _THREAD_GAMES = 64, 8  # with fewer, threads spend their time waiting for the GIL
_THREAD_WORK = 2**22  # trials times weights, with which a wide core needs fewer trials

Average = Callable[[torch.Tensor], torch.Tensor]  # over the learners


def alone(values: torch.Tensor) -> torch.Tensor:
    return values


class Sampler(SingleAgentEnvRunner):
    """RLlib's env runner. It plays a learner's `rows` of each batch, on threads or on a `pool`."""

    iteration: int
    rows: range
    pool: Pool | None = None

    def make_env(self) -> None:
        """Each rollout makes its own."""

    def get_spaces(self) -> dict[str, tuple[Box, Discrete[np.int64]]]:
        env = make_env(self.config.env_config["config"].env, framed=True)
        actions = Box(-1, 1, (env.action_count,)) if env.continuous else Discrete(env.action_count)
        spaces: Any = Box(0, 1, (env.observation_size,)), actions
        return dict.fromkeys(("__env__", "__env_single__", DEFAULT_MODULE_ID), spaces)

    def assert_healthy(self) -> None:
        assert self.module is not None

    def sample(self, **_: Any) -> list[Rollout]:
        policy, first, count = self.module.policy, self.rows.start, len(self.rows)
        if self.pool:
            weights = ray.put({name: w.numpy() for name, w in policy.state_dict().items()})
            rollouts = self.pool.map("sample", count, weights, self.iteration, first)
        else:
            weights = sum(weight.numel() for weight in policy.core.parameters())
            least = min(max(_THREAD_WORK // weights, _THREAD_GAMES), _THREAD_TRIALS)
            least = _THREAD_GAMES if policy.config.game else least
            parts = 1 if policy.config.gym else min(threads.THREADS, count // least or 1)
            cuts = [first + count * k // parts for k in range(parts + 1)]
            play = partial(collect, policy, self.iteration)
            rollouts = threads.parallel_map(play, cuts[:-1], cuts[1:])
        self._increase_sampled_metrics(sum(map(len, rollouts)), count)
        return rollouts


class RolloutsToBatch(ConnectorV2):
    """Cuts rollouts into equal sequences, and standardises their advantages."""

    average: Average = staticmethod(alone)

    def __call__(
        self,
        *,
        rl_module: Any,
        episodes: list[Rollout],
        shared_data: dict[str, Any],
        metrics: Any,
        **_: Any,
    ) -> dict[str, Any]:
        module = rl_module[DEFAULT_MODULE_ID]
        policy, module.frames = module.policy, None
        length = policy.config.ppo.length

        def joined(name: str) -> torch.Tensor:
            arrays = [getattr(rollout, name) for rollout in episodes]
            return torch.from_numpy(np.concatenate(arrays)).to(policy.head.weight.device)

        def sequences(name: str) -> torch.Tensor:
            return joined(name).flatten(0, 1).unflatten(0, (-1, length))

        logits, actions, advantages = map(sequences, ("logits", "actions", "advantages"))
        played, logits = sequences("played"), module.distribution_inputs(logits).detach()
        mean_return = joined("returns").sum().item() / sum(rollout.trials for rollout in episodes)
        metrics.log_value((DEFAULT_MODULE_ID, "return"), mean_return, window=1)
        metrics.log_value((DEFAULT_MODULE_ID, "steps"), played.sum().item(), window=1)
        if policy.config.game:
            # A rollout has its frames step by step, and the batch is trial by trial.
            module.frames, counted = joined("observations"), advantages[played]
            firsts = np.cumsum([0, *(len(rollout.observations) for rollout in episodes)])
            numbers = [
                first - 1 + rollout.played.T.cumsum().reshape(-1, len(rollout.played)).T
                for first, rollout in zip(firsts, episodes, strict=False)
            ]
            rows = torch.from_numpy(np.concatenate(numbers)).reshape(played.shape)
            seen = {Columns.OBS: rows.to(played.device), Columns.LOSS_MASK: played}
        elif policy.config.gym:
            seen = {Columns.OBS: sequences("observations"), Columns.LOSS_MASK: played}
            counted = advantages[played]
        else:
            seen, counted = {Columns.OBS: sequences("observations")}, advantages
        mean = self.average(own := counted.mean())
        spread = self.average(counted.std() ** 2 + (own - mean) ** 2).sqrt()
        # This makes RLlib slice and shuffle whole sequences.
        shared_data[f"_zero_padded_for_mid={DEFAULT_MODULE_ID}"] = True
        columns = {
            **seen,
            Columns.ACTIONS: actions,
            Columns.ACTION_DIST_INPUTS: logits,
            Columns.ACTION_LOGP: module.action_dist_cls.from_logits(logits).logp(actions),
            Columns.ADVANTAGES: (advantages - mean) / (spread + 1e-8),
            Columns.VALUE_TARGETS: sequences("value_targets"),
            Columns.STATE_IN: {"flat": joined("states").flatten(0, 1)},
            Columns.SEQ_LENS: np.full(len(actions), length),
        }
        return {DEFAULT_MODULE_ID: columns}
