"""ES on Ray. Each generation, a worker gets the mean and its seeds, and returns fitnesses."""

from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
import ray
import torch
from joblib import cpu_count
from torch import Tensor

from rayexp.cluster import connected
from rayexp.custom_models.kernels.threads import one_torch_thread
from rayexp.policies import RunPolicy
from rayexp.training.fitness import Scorer
from rayexp.training.trainer import adam_state, restore_adam


class ESTrainer:
    def __init__(self, policy: RunPolicy, iteration: int, state: Mapping[str, Tensor]) -> None:
        self.policy, self._generation = policy, iteration
        config = policy.config
        self._scorer = Scorer(config)
        self._mean = self._scorer.tying.read(policy)
        self._adam = torch.optim.Adam([self._mean], maximize=True)
        restore_adam(self._adam, state)

        pairs = config.es.population // 2
        tiles = np.arange(0, pairs, self._scorer.tile_pairs)
        workers = min(cpu_count() if config.workers is None else config.workers, len(tiles))
        starts = [int(share[0]) for share in np.array_split(tiles, max(workers, 1))]
        self._shares = list(zip(starts, [*starts[1:], pairs], strict=True))
        self._actors = []
        with ExitStack() as stack:
            if workers:
                stack.enter_context(connected(workers))
                gpus = 1 / workers if config.device == "cuda" else 0
                remote = ray.remote(num_cpus=1, num_gpus=gpus, max_restarts=3, max_task_retries=3)
                self._actors = [remote(Scorer).remote(config) for _ in range(workers)]
                for actor in self._actors:
                    stack.callback(ray.kill, actor)
            self.close = stack.pop_all().close

    @one_torch_thread()
    def iterate(self) -> dict[str, float]:
        es, generation, scorer = self.policy.config.es, self._generation, self._scorer
        sigma = es.annealed(es.sigma, es.sigma_final_share, generation)
        seeds, mean = scorer.noise.seeds(generation, es.population // 2), self._mean.numpy()
        jobs = [(mean, sigma, generation, first, seeds[first:end]) for first, end in self._shares]
        if self._actors:
            calls = zip(self._actors, jobs, strict=True)
            results = ray.get([actor.score.remote(*job) for actor, job in calls])
        else:
            results = [scorer.score(*job) for job in jobs]
        fitness = np.concatenate([scores for scores, _ in results])

        self._mean.grad = scorer.noise.gradient(sigma, seeds, fitness)
        self._adam.param_groups[0]["lr"] = es.annealed(es.learning_rate, es.final_share, generation)
        self._adam.step()
        self.policy.load_state_dict(scorer.tying.weights(self._mean))
        self._generation += 1
        return {"steps": sum(steps for _, steps in results), "fitness": float(np.nanmean(fitness))}

    def state(self) -> dict[str, Tensor]:
        return adam_state(self._adam)
