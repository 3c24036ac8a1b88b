"""PPO's data: whole trials played in lockstep into arrays, and their advantages."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Floats, Integers, Loop
from rayexp.envs.levels import pick_levels
from rayexp.policies import RunPolicy, make_env


@dataclass
class Rollout:
    """Arrays are `[trials, steps, ...]`. Its length is its number of steps, as RLlib expects."""

    observations: Floats
    actions: Integers
    logits: Floats
    advantages: Floats
    value_targets: Floats
    states: Floats  # before each sequence, not each step
    returns: Floats  # one for each trial

    def __len__(self) -> int:
        return self.actions.size


def collect(policy: RunPolicy, iteration: int, first: int, end: int) -> Rollout:
    """Play trials `first` to `end` of an iteration's batch, which the run's seed alone decides."""
    config, count = policy.config, end - first
    ppo, env = config.ppo, make_env(config.maze_at(iteration))
    generator = np.random.PCG64([config.seed, 2, iteration]).advance(first * ppo.trial_steps)
    draws = iter(np.random.Generator(generator).random((count, ppo.trial_steps)).T)
    loop = Loop(
        Agent(policy),
        env,
        pick_levels("train", count, config.seed, iteration, skip=first),
        forget_failures=policy.forgets_failures,
        choose=lambda logits: sample(logits, next(draws)),
    )
    observations = np.empty((count, ppo.trial_steps, env.observation_size), np.float32)
    states, steps = [], []
    for t in range(ppo.trial_steps):
        if t % ppo.length == 0:
            states.append(loop.state.cpu().numpy().copy())
        observations[:, t] = env.observation
        steps.append(loop.step()[:3])
    readings, actions, rewards = (np.array(column) for column in zip(*steps, strict=True))
    # A trial is cut off, not finished, so the value of the step after it stands for the rest.
    after = loop.agent.step(loop.state, env.observation, loop.active)
    values = np.concatenate([readings[..., -1], after[None, :, -1]])
    advantages = estimate_advantages(rewards, values, ppo.gamma, ppo.gae_lambda)
    by_step: tuple[NDArray[Any], ...] = (
        actions,
        readings[..., :-1],
        advantages,
        advantages + values[:-1],
    )
    actions, logits, advantages, targets = (array.swapaxes(0, 1).copy() for array in by_step)
    return Rollout(
        observations, actions, logits, advantages, targets, np.stack(states, 1), rewards.sum(0)
    )


@njit(cache=True, nogil=True)
def sample(logits: Floats, draws: NDArray[np.float64]) -> Integers:
    """An action from each row's softmax, given a uniform draw in [0, 1) for it."""
    actions, cumulative = np.zeros(len(logits), np.int64), np.empty(logits.shape[1])
    for row in range(len(logits)):
        largest, total = logits[row, 0], 0.0
        for action in range(1, len(cumulative)):
            largest = max(largest, logits[row, action])
        for action in range(len(cumulative)):
            total += np.exp(logits[row, action] - largest)
            cumulative[action] = total
        for action in range(len(cumulative) - 1):
            actions[row] += cumulative[action] <= draws[row] * total
    return actions


def estimate_advantages(rewards: Floats, values: Floats, gamma: float, gae_lambda: float) -> Floats:
    """GAE (Schulman et al., 2016) from `[steps, trials]` rewards and one more step of values.

    Value flows across the end of an episode, since memory does.
    """
    advantages = rewards + gamma * values[1:] - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * gae_lambda * advantages[t + 1]
    return advantages
