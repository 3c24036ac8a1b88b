"""The `cycles` analysis: where a policy's closed loop ends up, on each of many mazes."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis.closed_loop import LevelCycle, closed_loop_cycles
from rayexp.analysis.cycles import Status
from rayexp.analysis.projection import projection
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Integers
from rayexp.envs.maze import Maze
from rayexp.studies.subject import Arrays, Study, Subject, summarized

EXAMPLES = 3
_APPROACH_EPISODES = 4
_MEASURES = "period", "closure_error", "transient", "action_transient"
_SETTLES = Claim("Most levels end in a limit cycle that solves them", "Share of levels that do")


@dataclass(frozen=True)
class CycleStudy(Study):
    """Shares are of all `levels` tried. Medians are over those that closed, or None if none did."""

    levels: int
    fixed_point: float
    cycle: float
    not_converged: float
    diverged: float
    solves: float
    spans_episodes: float
    untrained_solves: float
    median_period: float | None
    median_closure_error: float | None
    median_transient: float | None
    median_action_transient: float | None
    by_level: dict[int, LevelCycle] = field(repr=False)


def study_cycles(subject: Subject) -> CycleStudy:
    def play(agent: Agent, levels: Integers) -> list[tuple[int, LevelCycle, LevelCycle]]:
        settings = subject.config.cycles.model_dump()
        trained, untrained = (
            closed_loop_cycles(partial(subject.starter(player), levels), **settings)
            for player in (agent, Agent(subject.untrained()))
        )
        return list(zip(levels.tolist(), trained, untrained, strict=True))

    rows = [r for tile in subject.tiles("Cycles", subject.config.levels, play) for r in tile]
    by_level = {level: cycle for level, cycle, _ in rows}
    cycles = by_level.values()
    statuses, closed = Counter(c.status for c in cycles), [c for c in cycles if c.period]
    summary: dict[str, Any] = {name: statuses[name] / len(cycles) for name in get_args(Status)}
    for name in _MEASURES:
        values = np.array([getattr(cycle, name) for cycle in closed])
        summary[f"median_{name}"] = summarized(np.median, values)
    solves, control = np.array([[cycle.solves, untrained.solves] for _, cycle, untrained in rows]).T
    return CycleStudy(
        levels=len(cycles),
        solves=float(solves.mean()),
        spans_episodes=sum((c.episodes or 0) > 1 for c in cycles) / len(cycles),
        untrained_solves=float(control.mean()),
        by_level=by_level,
        **summary,
        verdicts=[_SETTLES.judge_means(solves, {"half": 0.5, "untrained network": control})],
        arrays=_examples(subject, by_level),
    )


def _examples(subject: Subject, by_level: dict[int, LevelCycle]) -> Arrays:
    """The first levels tried that have a cycle, solving ones first, under `NUMBER/name`."""
    closed = [(level, cycle) for level, cycle in by_level.items() if cycle.period]
    chosen = sorted(closed, key=lambda pair: not pair[1].solves)[:EXAMPLES]
    drawn = (_example(subject, level, cycle) for level, cycle in chosen)
    return {f"{k}/{name}": v for k, example in enumerate(drawn) for name, v in example.items()}


def _example(subject: Subject, level: int, cycle: LevelCycle) -> Arrays:
    policy = subject.trained()
    loop = subject.starter(Agent(policy))(np.array([level]))
    env = cast(Maze, loop.env)

    def episode() -> tuple[NDArray[Any], NDArray[Any]]:
        path, states = [], []
        while True:
            path.append(env.position()[0])
            states.append(loop.state[0, policy.core.memory].numpy(force=True).copy())
            step = loop.step()
            if step.ended[0]:
                return np.array([*path, env.last_position()[0]]), np.array(states)

    first = [episode() for _ in range(_APPROACH_EPISODES)]
    loop.run((cycle.transient or 0) - int(env.tally.steps[0]))
    episode()
    last = [episode() for _ in range(cycle.episodes or 1)]
    states = np.concatenate([states for _, states in last])[: cycle.period]
    approach = np.concatenate([states for _, states in first])
    # The loop's own plane, unless it is too short to have one.
    basis = states if len(states) > 2 else np.concatenate([approach, states])
    project = projection(basis, 3)
    return {
        "level": np.array(level),
        "walls": env.walls()[0],
        "goal": env.goal()[0],
        "shortest": env.shortest()[0],
        "first_path": first[0][0],
        "last_path": last[-1][0],
        "states": states,
        "approach": project(approach),
        "loop": project(states),
    }
