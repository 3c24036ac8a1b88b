"""How well a policy solves mazes, and how much it improves within a trial."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rayexp.config import EvaluateConfig
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Integers, Loop
from rayexp.envs.maze import Maze
from rayexp.policies import RunPolicy, make_env
from rayexp.studies.tiles import each_tile

RECENT_STEPS = 300  # an agent with no goal this close to the trial's end has lost its way


@dataclass(frozen=True)
class Evaluation:
    """Means over `levels` trials with greedy actions. `standard_error` has one for each score."""

    solved: float
    first_spl: float
    final_spl: float
    standard_error: dict[str, float]
    levels: int


def maze_scores(env: Maze) -> dict[str, NDArray[np.float64]]:
    """Each trial's scores. SPL is the shortest path's length over the episode's."""
    tally, shortest = env.tally, env.shortest()
    solved = tally.goals > 0
    settled = (tally.goals > 1) & (tally.steps - tally.last_goal_step < RECENT_STEPS)
    return {
        "solved": solved.astype(float),
        "first_spl": solved * shortest / tally.first_length.clip(1),
        "final_spl": settled * shortest / tally.last_length.clip(1),
    }


def evaluate_policy(policy: RunPolicy, config: EvaluateConfig) -> Evaluation:
    def play(agent: Agent, levels: Integers) -> dict[str, NDArray[np.float64]]:
        env = make_env(config.env)
        Loop(agent, env, levels, forget_failures=policy.forgets_failures).run(config.steps)
        return maze_scores(env)

    tiles = list(each_tile(policy, config, play))
    scores = {name: np.concatenate([tile[name] for tile in tiles]) for name in tiles[0]}
    return Evaluation(
        **{name: float(values.mean()) for name, values in scores.items()},
        standard_error={k: float(v.std() / np.sqrt(len(v))) for k, v in scores.items()},
        levels=config.levels,
    )
