"""What is drawn of one level's cycle: the level, the agent's episodes and its hidden state."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rayexp.analysis.closed_loop import LevelCycle
from rayexp.analysis.harvest import resumed
from rayexp.analysis.projection import projection
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.vision import FRAME, FRAME_SIZE
from rayexp.envs.maze import Maze
from rayexp.policies import make_env
from rayexp.studies.subject import Arrays, Subject

EXAMPLES = 3
_APPROACH_EPISODES, _KICKED_PERIODS = 4, 3
_SHORTEST_GAME = 10


def examples(subject: Subject, by_level: dict[int, LevelCycle]) -> Arrays:
    """The first levels tried that have a cycle, solving ones first, under `NUMBER/name`."""
    closed = [(level, cycle) for level, cycle in by_level.items() if cycle.period]
    chosen = sorted(closed, key=lambda pair: -interest(subject, pair[1]))[:EXAMPLES]
    drawn = (example(subject, level, cycle) for level, cycle in chosen)
    return {f"{k}/{name}": v for k, arrays in enumerate(drawn) for name, v in arrays.items()}


def interest(subject: Subject, cycle: LevelCycle) -> int:
    """Highest for a cycle that solves its level. In a game, one of a few steps shows little."""
    trivial = subject.config.game and (cycle.period or 0) < _SHORTEST_GAME
    return cycle.solves * (1 if trivial else 2)


def example(subject: Subject, level: int, cycle: LevelCycle, kicks: int = 0) -> Arrays:
    """With `kicks`, it also has the `kicked` states that follow noise added at the loop's start."""
    policy = subject.trained()
    start, memory = subject.starter(Agent(policy), strict=True), policy.core.memory
    loop, actions = start(np.array([level])), []

    def episode() -> tuple[NDArray[Any], NDArray[Any]]:
        path, states = [], []
        while True:
            path.append(loop.env.position()[0])
            states.append(loop.state[0, memory].numpy(force=True).copy())
            step = loop.step()
            actions.append(step.actions[0])
            if step.ended[0]:
                return np.array([*path, loop.env.last_position()[0]]), np.array(states)

    first = [episode() for _ in range(_APPROACH_EPISODES)]
    loop.run((cycle.transient or 0) - len(actions))
    episode()
    actions.clear()
    last = [episode() for _ in range(cycle.episodes or 1)]
    states = np.concatenate([states for _, states in last])[: cycle.period]
    approach = np.concatenate([states for _, states in first])
    # The loop's own plane, unless it is too short to have one.
    project = projection(states if len(states) > 2 else np.concatenate([approach, states]), 3)
    if isinstance(env := loop.env, Maze):
        arrays = {"walls": env.walls()[0], "goal": env.goal()[0], "shortest": env.shortest()[0]}
    elif subject.config.gym:
        arrays = {"actions": np.array(actions[: len(states)])}
    else:
        arrays = {"frames": _frames(subject, level, actions[: len(states)])}
    if kicks:
        noise = subject.random(level).standard_normal((kicks, policy.core.state_size), np.float32)
        state = loop.state.cpu() + subject.config.perturbation.size * torch.from_numpy(noise)
        loop = resumed(start, np.full(kicks, level), state, env.snapshot().repeat(kicks, 0))
        trace = []
        for _ in range(_KICKED_PERIODS * len(states)):
            trace.append(project(loop.state[:, memory].numpy(force=True)))
            loop.step()
        arrays["kicked"] = np.stack(trace, 1)
    return arrays | {
        "level": np.array(level),
        "solves": np.array(cycle.solves),
        "first_path": first[0][0],
        "last_path": last[-1][0],
        "states": states,
        "approach": project(approach),
        "loop": project(states),
    }


def _frames(subject: Subject, level: int, actions: list[int]) -> NDArray[np.uint8]:
    """What the agent saw before each action."""
    env, frames = make_env(subject.config.env), []
    env.start(np.array([level]))
    for action in actions:
        frames.append(env.observation[0, :FRAME_SIZE].reshape(FRAME).copy())
        env.step(np.array([action]), np.ones(1, bool))
    return np.array(frames)
