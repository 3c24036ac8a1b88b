"""How well a policy solves its levels, and how much it improves within a trial."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayexp.config import TrainConfig
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Actions, Floats, Integers, Loop, drawn
from rayexp.envs.maze import Maze
from rayexp.envs.replayed import Replayed
from rayexp.errors import InputError
from rayexp.policies import RunPolicy, TaskPolicy
from rayexp.studies.tiles import each_tile
from rayexp.study_config import EvaluateConfig

RECENT_STEPS = 300  # an agent with no goal this close to the trial's end has lost its way
VALIDATION_MAZES = 256

Scores = dict[str, NDArray[np.float64]]


@dataclass(frozen=True)
class Evaluation:
    """Means over `levels` trials with greedy actions. `standard_error` has one for each score."""

    solved: float
    first_spl: float
    final_spl: float
    standard_error: dict[str, float]
    levels: int


@dataclass(frozen=True)
class Returns:
    """Means over `levels` trials. `episode_returns` has one for each episode of a trial.

    `mean_return` and `solved` are those of first episodes, and `random_return` that of uniformly
    random actions on the same levels.
    """

    mean_return: float
    solved: float
    episode_returns: list[float]
    final_return: float
    random_return: float
    standard_error: dict[str, float]
    levels: int


def maze_scores(env: Maze) -> Scores:
    """Each trial's scores. SPL is the shortest path's length over the episode's."""
    tally, shortest = env.tally, env.shortest()
    solved = tally.goals > 0
    settled = (tally.goals > 1) & (tally.steps - tally.last_goal_step < RECENT_STEPS)
    return {
        "solved": solved.astype(float),
        "first_spl": solved * shortest / tally.first_length.clip(1),
        "final_spl": settled * shortest / tally.last_length.clip(1),
    }


def evaluate_policy(policy: TaskPolicy, config: EvaluateConfig) -> Evaluation | Returns:
    def play(agent: Agent, levels: Integers) -> Scores:
        if isinstance(env := policy.make_env(config.env), Maze):
            Loop(agent, env, levels, forget_failures=policy.forgets_failures).run(config.steps)
            return maze_scores(env)
        luck = {"random_return": _random_returns(env, config.seed, levels)}
        return _game_scores(policy, config, agent, levels) | luck

    scores = _joined(policy, config, play)
    by_episode = scores.pop("episode_returns", None)
    means: dict[str, Any] = {name: float(values.mean()) for name, values in scores.items()}
    means["standard_error"] = {k: float(v.std() / np.sqrt(len(v))) for k, v in scores.items()}
    if by_episode is None:
        return Evaluation(**means, levels=config.levels)
    return Returns(**means, episode_returns=by_episode.mean(0).tolist(), levels=config.levels)


def final_test(config: TrainConfig) -> EvaluateConfig:
    scoring = {} if config.maze else config.scoring.model_dump(exclude={"validation_levels"})
    return EvaluateConfig(env=config.env, **scoring)


def validate(policy: RunPolicy) -> dict[str, float]:
    """The scores of a learning curve."""
    trained = policy.config
    count = VALIDATION_MAZES if trained.maze else trained.scoring.validation_levels
    config = EvaluateConfig(env=trained.env, split="validation", levels=count)
    if trained.maze:
        scores = evaluate_policy(policy, config)
        return {name: getattr(scores, name) for name in ("solved", "first_spl", "final_spl")}
    once = config.model_copy(update={"episodes": 1})
    played = _joined(policy, once, partial(_game_scores, policy, once))
    return {name: float(played[name].mean()) for name in ("solved", "mean_return")}


def _joined(
    policy: TaskPolicy, config: EvaluateConfig, play: Callable[[Agent, Integers], Scores]
) -> Scores:
    tiles = list(each_tile(policy, config, play))
    return {name: np.concatenate([tile[name] for tile in tiles]) for name in tiles[0]}


def _game_scores(
    policy: TaskPolicy, config: EvaluateConfig, agent: Agent, levels: Integers
) -> Scores:
    """Every episode is played to its end."""
    random = np.random.default_rng([config.seed, int(levels[0])])

    def sampled(readings: Floats) -> Actions:
        return drawn(policy, readings, random.random((len(readings), policy.draws)))

    env = policy.make_env(config.env)
    # Procgen is scored as its baselines are, with actions chosen as in training.
    usual = "sampled" if config.game and not policy.forgets_failures else "greedy"
    if config.actions == "sampled" and env.continuous and policy.log_std is None:
        raise InputError("This policy has no spread to sample from. Use actions=greedy.")
    loop = Loop(
        agent,
        env,
        levels,
        forget_failures=policy.forgets_failures,
        episodes=config.episodes,
        choose=sampled if (config.actions or usual) == "sampled" else None,
    )
    returns, solved = np.zeros((2, len(levels), config.episodes + 1))
    rows, episode = np.arange(len(levels)), np.zeros(len(levels), np.int64)
    while loop.active.any():
        step = loop.step()
        returns[rows, episode] += step.reward
        solved[rows, episode] += step.solved
        episode += step.ended
    return {
        "mean_return": returns[:, 0],
        "solved": solved[:, 0],
        "final_return": returns[:, -2],
        "episode_returns": returns[:, :-1],
    }


def _random_returns(env: Replayed, seed: int, levels: Integers) -> NDArray[np.float64]:
    random = np.random.default_rng([seed, int(levels[0]), 1])
    env.start(levels)
    returns, active = np.zeros(len(levels)), np.ones(len(levels), bool)
    while active.any():
        outcome = env.step(env.random_actions(random, len(levels)), active)
        returns, active = returns + outcome.reward, active & ~outcome.ended
    return returns
