"""PPO's data: trials played in lockstep into arrays, and their advantages."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rayexp.config import TrainConfig
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Actions, Flags, Floats, Loop, drawn
from rayexp.envs.levels import pick_levels
from rayexp.envs.replayed import Replayed
from rayexp.policies import RunPolicy


@dataclass
class Rollout:
    """Arrays are `[rows, steps, ...]`. Its length is its number of steps, as RLlib expects.

    A row of mazes is one trial. Any other trial that ends leaves its row idle until the next
    sequence, where another begins. Of Procgen's `observations` it has the `played`, in time order.
    """

    observations: NDArray[Any]
    played: Flags
    actions: Actions
    logits: Floats
    advantages: Floats
    value_targets: Floats
    states: Floats  # before each sequence, not each step
    returns: Floats  # one for each row
    trials: int

    def __len__(self) -> int:
        return self.actions.size


class TrialRunner:
    """All that a PPO worker does. It holds nothing between calls."""

    def __init__(self, config: TrainConfig) -> None:
        self._policy = RunPolicy(config)

    def sample(
        self, share: range, weights: dict[str, Floats], iteration: int, first: int
    ) -> Rollout:
        self._policy.load_state_dict({name: torch.tensor(w) for name, w in weights.items()})
        return collect(self._policy, iteration, first + share.start, first + share.stop)


def collect(policy: RunPolicy, iteration: int, first: int, end: int) -> Rollout:
    """Play rows `first` to `end` of an iteration's batch, which the run's seed alone decides."""
    config, count = policy.config, end - first
    ppo, env = config.ppo, policy.make_env(config.env_at(iteration))
    skipped = first * ppo.trial_steps * policy.draws
    random = np.random.Generator(np.random.PCG64([config.seed, 2, iteration]).advance(skipped))
    draws = iter(random.random((count, ppo.trial_steps, policy.draws)).swapaxes(0, 1))
    starts = 1 if config.maze else ppo.trial_steps // ppo.length
    levels = pick_levels("train", count * starts, config.seed, iteration, skip=first * starts)
    loop = Loop(
        Agent(policy),
        env,
        levels[::starts],
        forget_failures=policy.forgets_failures,
        episodes=None if config.maze else 1 if env.forgetful else ppo.episodes,
        choose=lambda logits: drawn(policy, logits, next(draws)),
    )
    observations = np.empty((count, ppo.trial_steps, env.observation_size), env.observation.dtype)
    frames, filled = observations.reshape(-1, env.observation_size), 0
    played, going = np.ones((2, ppo.trial_steps, count), bool)
    states, steps, trials = [], [], count
    for t in range(ppo.trial_steps):
        if t % ppo.length == 0:
            if isinstance(env, Replayed):
                trials += len(rows := np.flatnonzero(~loop.active))
                env.replace(rows, levels[rows * starts + t // ppo.length])
                loop.renew(rows)
            states.append(loop.state.cpu().numpy().copy())
        played[t] = loop.active
        if config.game:
            seen = env.observation[loop.active]
            frames[filled : (filled := filled + len(seen))] = seen
        else:
            observations[:, t] = env.observation
        steps.append(loop.step()[:3])
        going[t] = loop.active
    readings, actions, rewards = (np.array(column) for column in zip(*steps, strict=True))
    # Where a trial is cut off, not finished, the value of the step after it stands for the rest.
    after = loop.agent.step(loop.state, env.observation, loop.active)
    values = np.concatenate([readings[..., -1], after[None, :, -1]])
    scaled = rewards * np.float32(1 if config.maze else ppo.reward_scale)
    advantages = estimate_advantages(scaled, values, going, ppo.gamma, ppo.gae_lambda)
    by_step: tuple[NDArray[Any], ...] = (
        *(played, actions, readings[..., :-1]),
        *(advantages, advantages + values[:-1]),
    )
    played, actions, logits, advantages, targets = (a.swapaxes(0, 1).copy() for a in by_step)
    return Rollout(
        frames[:filled] if config.game else observations,
        *(played, actions, logits, advantages, targets),
        *(np.stack(states, 1), rewards.sum(0), trials),
    )


def estimate_advantages(
    rewards: Floats, values: Floats, going: Flags, gamma: float, gae_lambda: float
) -> Floats:
    """GAE (Schulman et al., 2016) from `[steps, trials]` rewards and one more step of values.

    Value flows across the end of an episode, since memory does, while the trial is `going` on.
    """
    advantages = rewards + gamma * (going * values[1:]) - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * gae_lambda * (going[t] * advantages[t + 1])
    return advantages
