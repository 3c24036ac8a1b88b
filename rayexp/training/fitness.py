"""Scores mirrored pairs of an ES population. This is all that an ES worker does."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from rayexp.config import TrainConfig
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Floats, Loop
from rayexp.envs.levels import pick_levels
from rayexp.envs.maze import Maze
from rayexp.envs.replayed import Replayed
from rayexp.policies import RunPolicy
from rayexp.training.es import Fitness, Noise, Seeds

# A tile is stepped as one batch: enough trials to hide Python's cost, few enough to stay in cache.
# On a GPU, as many as fit in a small share of its memory. Limits: mazes, games and values.
_TILE = {"cpu": (512, 64, 2**22), "cuda": (2**14, 512, 2**27)}


def adaptation(env: Maze, episodes: int | None) -> NDArray[np.float64]:
    """The share of cells seen until the goal is found; then 1, plus up to 2 for later episodes."""
    tally = env.tally
    possible = episodes - 1 if episodes else tally.steps / env.shortest()
    explored = tally.cells_seen / env.free_cells()
    return np.where(tally.goals > 0, 1 + 2 * tally.later_spl.astype(float) / possible, explored)


def last_episode(env: Maze, episodes: int | None) -> NDArray[np.float64]:
    """The paper's Algorithm 1: minus the length of the last solved episode, or of a timeout."""
    return -np.where(env.tally.goals > 0, env.tally.last_length, float(env.timeout))


FITNESS = {"adaptation": adaptation, "last_episode": last_episode}


class Scorer:
    """Holds nothing between calls, so any worker can score any tile, with the same result."""

    def __init__(
        self,
        config: TrainConfig,
        device: str | None = None,
        buffers: Mapping[str, Floats] | None = None,
    ) -> None:
        self._config, self._policy = config, RunPolicy(config)
        for name, saved in (buffers or {}).items():
            self._policy.get_buffer(name).copy_(torch.tensor(saved))
        self._device = device or config.device
        self.tying = self._policy.tying()
        self.noise = Noise(self.tying.size, config.seed, self._device)
        self._policy.to(self._device)
        es, (mazes, games, most) = config.es, _TILE[config.device]
        values = sum(weight.numel() for weight in self._policy.parameters())
        values += es.trials * self._policy.core.state_size
        trials = games if config.game else mazes
        pairs = min(trials // es.trials, most // values, es.population // 4) // 2
        # A power of two, so that tiles divide evenly among the usual numbers of workers.
        self.tile_pairs: int = 2 ** (max(pairs, 1).bit_length() - 1)

    def score(
        self, mean: Floats, sigma: float, generation: int, first: int, seeds: Seeds
    ) -> tuple[Fitness, int]:
        """The fitness of the pairs from number `first` on, and the steps that they took."""
        config, trials = self._config, self._config.es.trials
        center = torch.tensor(mean, device=self._device)
        fitness, steps = np.empty((len(seeds), 2)), 0
        for start in range(0, len(seeds), self.tile_pairs):
            tile = slice(start, start + self.tile_pairs)
            members = self.noise.members(center, sigma, seeds[tile])
            count, skip = len(seeds[tile]) * trials, (first + start) * trials
            levels = pick_levels("train", count, config.seed, generation, skip=skip)
            mirrored = levels.reshape(-1, 1, trials).repeat(2, 1).ravel()
            env = self.play(members, mirrored, generation)
            if isinstance(env, Replayed):
                scores = env.tally.reward
            else:
                scores = FITNESS[config.es.fitness](env, config.es.episodes)
            fitness[tile] = scores.reshape(-1, 2, trials).mean(2)
            steps += int(env.tally.steps.sum())
        return fitness, steps

    def score_tiles(
        self, tiles: range, mean: bytes, sigma: float, generation: int
    ) -> tuple[bytes, int]:
        """`score`, with bytes for arrays, which Ray would pickle."""
        first, end = tiles.start * self.tile_pairs, tiles.stop * self.tile_pairs
        seeds = self.noise.seeds(generation, self._config.es.population // 2)[first:end]
        fitness, steps = self.score(
            np.frombuffer(mean, np.float32), sigma, generation, first, seeds
        )
        return fitness.tobytes(), steps

    def play(
        self, members: torch.Tensor, levels: NDArray[np.int64], generation: int = 0
    ) -> Maze | Replayed:
        """Play each member's share of `levels`, and return the environment with its tally."""
        es, env = self._config.es, self._policy.make_env(self._config.env_at(generation))
        agent = Agent(self._policy, self.tying.weights(members), fixed_point=es.fixed_point)
        forgets = self._policy.forgets_failures
        loop = Loop(agent, env, levels, forget_failures=forgets, episodes=es.episodes)
        for _ in range(es.trial_steps):
            loop.step()
            if es.patience and isinstance(env, Maze):
                loop.active &= env.tally.idle < es.patience
            if not loop.active.any():
                break
        return env
