"""PPO's learners as Ray actors. Each has its share of the trials, and they average gradients."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import RayActorError
from torch import Tensor

from rayexp.cluster import placed
from rayexp.config import TrainConfig
from rayexp.custom_models.loop import Floats
from rayexp.errors import WorkerError
from rayexp.policies import RunPolicy
from rayexp.pool import launch, own_errors
from rayexp.workers import learner_request

Arrays = dict[str, Floats]


class RemotePPO:
    """Stands in for `PPOTrainer`. This process needs no GPU."""

    def __init__(self, policy: RunPolicy, iteration: int, state: Mapping[str, Tensor]) -> None:
        self.policy, config = policy, policy.config
        start = config, _arrays(policy.state_dict()), iteration, _arrays(state)
        self._actors, self._starting = [], []
        with ExitStack() as stack:
            granted, averager = stack.enter_context(placed(learner_request(config))), None
            if granted.count > 1:
                averager = ray.remote(num_cpus=0)(Averager).remote(granted.count)
                stack.callback(ray.kill, averager)
            for rank in range(granted.count):
                actor, started = launch(granted, Learner, *start, rank, averager)
                stack.callback(ray.kill, actor)
                self._actors.append(actor)
                self._starting.append(started)
            self.close = stack.pop_all().close

    def iterate(self) -> dict[str, float]:
        _all(self._starting)
        metrics = _all([actor.call.remote("iterate") for actor in self._actors])
        self.policy.load_state_dict(self._from_first("weights"))
        means = {name: fmean(found[name] for found in metrics) for name in metrics[0]}
        return means | {"steps": sum(found["steps"] for found in metrics)}

    def state(self) -> dict[str, Tensor]:
        return self._from_first("state")

    def _from_first(self, method: str) -> dict[str, Tensor]:
        return _tensors(_all([self._actors[0].call.remote(method)])[0])


class Learner:
    def __init__(
        self,
        config: TrainConfig,
        weights: Arrays,
        iteration: int,
        state: Arrays,
        rank: int,
        averager: Any,
    ) -> None:
        from rayexp.training.ppo import PPOTrainer
        from rayexp.training.ppo_data import alone

        def average(values: Tensor) -> Tensor:
            return values.new_tensor(ray.get(averager.mean.remote(rank, values.cpu().numpy())))

        policy, shared = RunPolicy(config), alone if averager is None else average
        policy.load_state_dict(_tensors(weights))
        self._trainer = PPOTrainer(policy, iteration, _tensors(state), rank, shared)
        self.iterate = self._trainer.iterate

    def weights(self) -> Arrays:
        return _arrays(self._trainer.policy.state_dict())

    def state(self) -> Arrays:
        return _arrays(self._trainer.state())


class Averager:
    """Goes through Ray, not NCCL, which would open ports and can't put two learners on one GPU."""

    def __init__(self, count: int) -> None:
        self._given: list[Any] = [None] * count
        self._all_here = asyncio.Barrier(count)

    async def mean(self, rank: int, values: Floats) -> Floats:
        self._given[rank] = values
        if await self._all_here.wait() == 0:
            self._mean = np.mean(self._given, 0)
        await self._all_here.wait()
        return self._mean


def _all(calls: list[Any]) -> list[Any]:
    """Stops at the first failure, since the other learners would wait for it for ever."""
    try:
        with own_errors():
            waiting = calls
            while waiting:
                done, waiting = ray.wait(waiting)
                ray.get(done)
            return ray.get(calls)
    except RayActorError:
        raise WorkerError("A PPO learner was lost. Add --resume to go on.") from None


def _arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
