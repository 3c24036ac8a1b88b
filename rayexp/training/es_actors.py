"""ES on Ray. Each generation, a worker gets the mean, draws its seeds and returns fitnesses."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import ray
from torch import Tensor

from rayexp.cluster import placed
from rayexp.custom_models.kernels.threads import one_torch_thread
from rayexp.policies import RunPolicy
from rayexp.pool import Pool
from rayexp.training.es import Adam
from rayexp.training.fitness import Scorer
from rayexp.workers import Request, has_cluster

_INLINE_BYTES = 90_000  # Ray would store a larger mean anew for each call
_WORTH_RAY = 15  # seconds of work; less is done before Ray and its actors would have paid their way


class ESTrainer:
    def __init__(self, policy: RunPolicy, iteration: int, state: Mapping[str, Tensor]) -> None:
        self.policy, self._generation = policy, iteration
        config = policy.config
        buffers = {name: values.numpy() for name, values in policy.named_buffers()}
        self._scorer = Scorer(config, config.device if config.workers == 0 else "cpu", buffers)
        self._mean = self._scorer.tying.read(policy)
        self._adam = Adam(self._mean, state)

        self._tiles = -(-config.es.population // 2 // self._scorer.tile_pairs)
        self._pool: Pool | None = None
        self._buffers, self._stack = buffers, ExitStack()
        self.close = self._stack.close
        # Left to itself, it first sees how long a generation takes.
        self._undecided = config.workers is None and config.device == "cpu" and not has_cluster()
        if config.workers != 0 and not self._undecided:
            self._hire()

    def _hire(self) -> None:
        config, self._undecided = self.policy.config, False
        with ExitStack() as stack:
            granted = stack.enter_context(placed(Request.of(config)))
            granted = replace(granted, count=min(granted.count, self._tiles))
            pool = Pool(granted, Scorer, config, None, self._buffers)
            self._pool = stack.enter_context(closing(pool))
            self._stack.enter_context(stack.pop_all())

    def _seconds_left(self, each: float) -> float:
        stop = self.policy.config.stop
        generations = (stop.iterations or math.inf) - self._generation
        return min(generations * each, 60 * (stop.minutes or math.inf))

    @one_torch_thread()
    def iterate(self) -> dict[str, float]:
        es, generation, scorer = self.policy.config.es, self._generation, self._scorer
        began = time.monotonic()
        sigma = es.annealed(es.sigma, es.sigma_final_share, generation)
        seeds, mean = scorer.noise.seeds(generation, es.population // 2), self._mean.numpy()
        if self._pool:
            sent = mean.tobytes() if mean.nbytes <= _INLINE_BYTES else ray.put(mean.tobytes())
            results = self._pool.map("score_tiles", self._tiles, sent, sigma, generation)
            fitness = np.frombuffer(b"".join(scores for scores, _ in results)).reshape(-1, 2)
            steps = sum(steps for _, steps in results)
        else:
            fitness, steps = scorer.score(mean, sigma, generation, 0, seeds)

        rate = es.annealed(es.learning_rate, es.final_share, generation)
        self._adam.step(scorer.noise.gradient(sigma, seeds, fitness), rate)
        self.policy.load_state_dict(scorer.tying.weights(self._mean), strict=False)
        self._generation += 1
        if self._undecided and self._seconds_left(time.monotonic() - began) > _WORTH_RAY:
            self._hire()
        return {"steps": steps, "fitness": float(np.nanmean(fitness))}

    def state(self) -> dict[str, Tensor]:
        return self._adam.state
