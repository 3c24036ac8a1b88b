"""RLlib's PPO, with its own loss and training step, on our module, runner and connector."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env import env_runner_group
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch import Tensor
from torch.optim import Optimizer

from rayexp.capacity import Grant
from rayexp.cluster import connected
from rayexp.custom_models.kernels.threads import one_torch_thread
from rayexp.custom_models.rllib_module import PolicyModule
from rayexp.policies import RunPolicy
from rayexp.pool import Pool
from rayexp.quiet import quiet
from rayexp.training.ppo_data import Average, RolloutsToBatch, Sampler, alone
from rayexp.training.rollouts import TrialRunner

logging.getLogger("ray.rllib.algorithms.algorithm_config").addFilter(
    lambda record: "on the new API stack!" not in record.getMessage()
)

_METRICS = {"steps": "steps", "return": "return", "entropy": "entropy", "value_loss": "vf_loss"}


class _PPO(PPO):
    def _setup_logdir(self) -> None:
        """RLlib would leave an empty folder in `~/ray_results` for every run."""


class _Learner(PPOTorchLearner):
    average: Average = staticmethod(alone)

    def compute_gradients(self, *arguments: Any, **keywords: Any) -> dict[Any, Tensor]:
        gradients = super().compute_gradients(*arguments, **keywords)
        if self.average is not alone:
            own = list(gradients.values())
            mean = self.average(torch.cat([gradient.flatten() for gradient in own]))
            for gradient, part in zip(own, mean.split([g.numel() for g in own]), strict=True):
                gradient.copy_(part.view_as(gradient))
        return gradients


def rllib_config(policy: RunPolicy, connector: RolloutsToBatch) -> PPOConfig:
    """That of one learner."""
    config, ppo = policy.config, policy.config.ppo
    batch = ppo.batch_steps // ppo.learners
    minibatch, sequences = batch // ppo.minibatches, batch // ppo.length
    # RLlib turns steps into sequences by this expression, which can round down to one too few.
    minibatch += int(sequences * (minibatch / batch)) * ppo.length < minibatch
    return (
        PPOConfig()
        .environment(env_config={"config": config})
        .rl_module(
            rl_module_spec=RLModuleSpec(
                PolicyModule, model_config={"policy": policy, "max_seq_len": ppo.length}
            )
        )
        .env_runners(
            env_runner_cls=Sampler,
            num_env_runners=0,
            sample_timeout_s=None,
            add_default_connectors_to_env_to_module_pipeline=False,
            add_default_connectors_to_module_to_env_pipeline=False,
        )
        .learners(
            learner_class=_Learner,
            learner_connector=lambda *_: connector,
            add_default_connectors_to_learner_pipeline=False,
            num_gpus_per_learner=int(config.device == "cuda"),
        )
        .training(
            train_batch_size_per_learner=batch,
            minibatch_size=minibatch,
            num_epochs=ppo.epochs,
            clip_param=ppo.clip,
            vf_loss_coeff=ppo.value_weight,
            vf_clip_param=float("inf"),
            use_kl_loss=False,
            grad_clip=ppo.max_gradient_norm,
        )
        # `iterate` checks the weights once, which is cheaper than each minibatch's gradients.
        .framework(torch_skip_nan_gradients=True)
        .reporting(log_gradients=False)
        .debugging(log_sys_usage=False)
    )


class PPOTrainer:
    """Learner number `rank`, in this process, with its share of the trials and of the workers."""

    def __init__(
        self,
        policy: RunPolicy,
        iteration: int,
        state: Mapping[str, Tensor],
        rank: int = 0,
        average: Average = alone,
    ) -> None:
        self.policy, self._iteration, config = policy, iteration, policy.config
        learners, trials = config.ppo.learners, config.ppo.trials // config.ppo.learners
        with ExitStack() as stack:
            pool, connector = None, RolloutsToBatch()
            if workers := len(range(rank, config.workers or 0, learners)):
                stack.enter_context(connected(config.workers or 0))
                pool = stack.enter_context(closing(Pool(Grant(workers), TrialRunner, config)))
            with _without_ray():
                self._algorithm = _PPO(rllib_config(policy, connector))
            stack.callback(self._algorithm.stop)
            self._sampler = self._algorithm.env_runner
            self._sampler.pool, self._sampler.rows = pool, range(rank * trials, (rank + 1) * trials)
            self._learner = self._algorithm.learner_group._learner
            self._learner.average = connector.average = average
            self._learning = self._learner.module[DEFAULT_MODULE_ID].policy
            if policy.config.model.symmetric:
                policy.tying().share_gradients(self._learning)
            self._learner.get_optimizer().param_groups[0]["fused"] = True
            if (share := policy.config.ppo.recurrent_share) != 1:
                recurrent = self._learning.get_parameter("core.weight_hh")
                _slow_down(self._learner.get_optimizer(), recurrent, share)
            _restore_adam(self._learner.get_optimizer(), state)
            self.close = stack.pop_all().close

    def iterate(self) -> dict[str, float]:
        config, ppo = self.policy.config, self.policy.config.ppo
        rate, entropy = (
            ppo.annealed(start, ppo.final_share, self._iteration)
            for start in (ppo.learning_rate, ppo.entropy)
        )
        self._learner.get_optimizer().param_groups[0]["lr"] = rate
        self._learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = Scheduler(entropy)
        self._sampler.iteration = self._iteration
        with _shuffling(config.seed, self._iteration), one_torch_thread(), _without_ray():
            results = self._algorithm.train()["learners"][DEFAULT_MODULE_ID]
        if not all(weight.isfinite().all() for weight in self._learning.parameters()):
            raise FloatingPointError("PPO's weights are no longer finite. Lower ppo.learning_rate.")
        self.policy.load_state_dict(self._learning.state_dict())
        self._iteration += 1
        metrics = {ours: float(results[theirs]) for ours, theirs in _METRICS.items()}
        return metrics | {"steps": round(metrics["steps"])}

    def state(self) -> dict[str, Tensor]:
        return _adam_state(self._learner.get_optimizer())


@contextmanager
def _without_ray() -> Iterator[None]:
    """RLlib would start Ray to store its config and weights for remote runners. It has none."""
    stand_in = SimpleNamespace(put=lambda value: value)
    with quiet(logging.getLogger("ray")), patch.object(env_runner_group, "ray", stand_in):
        yield


def _adam_state(optimizer: Optimizer) -> dict[str, Tensor]:
    state = optimizer.state_dict()["state"]
    return {f"{index}.{name}": value for index in state for name, value in state[index].items()}


def _restore_adam(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _slow_down(optimizer: Optimizer, weight: Tensor, share: float) -> None:
    """Take only a `share` of each update to `weight`. RLlib's Adam has one rate for all."""
    before = weight.detach().clone()

    def note(*_: object) -> None:
        before.copy_(weight.data)

    def shorten(*_: object) -> None:
        weight.data.lerp_(before, 1 - share)

    optimizer.register_step_pre_hook(note)
    optimizer.register_step_post_hook(shorten)


@contextmanager
def _shuffling(seed: int, iteration: int) -> Iterator[None]:
    """RLlib shuffles minibatches with NumPy's global generator: seed it, and then put it back."""
    callers = np.random.get_state()
    np.random.seed(np.random.SeedSequence([seed, 3, iteration]).generate_state(4))
    try:
        yield
    finally:
        np.random.set_state(callers)
