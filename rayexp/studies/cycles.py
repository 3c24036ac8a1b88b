"""The `cycles` analysis: where a policy's closed loop ends up, on each of many mazes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis.closed_loop import LevelCycle, closed_loop_cycles
from rayexp.analysis.cycles import Status
from rayexp.config import AnalyzeConfig
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Integers, Loop
from rayexp.policies import RunPolicy, make_env
from rayexp.studies.tiles import each_tile

EXAMPLES = 3
_APPROACH_EPISODES = 4
_MEASURES = "period", "closure_error", "transient", "action_transient"


@dataclass(frozen=True)
class CycleStudy:
    """Shares are of all `levels` tried. Medians are over those that closed, or None if none did."""

    levels: int
    fixed_point: float
    cycle: float
    not_converged: float
    diverged: float
    solves: float
    spans_episodes: float
    median_period: float | None
    median_closure_error: float | None
    median_transient: float | None
    median_action_transient: float | None
    by_level: dict[int, LevelCycle] = field(repr=False)


def study_cycles(
    policy: RunPolicy, config: AnalyzeConfig, on_progress: Callable[[int], None]
) -> CycleStudy:
    def play(agent: Agent, levels: Integers) -> dict[int, LevelCycle]:
        start = partial(_start, agent, policy, config, levels)
        cycles = closed_loop_cycles(start, **config.cycles.model_dump())
        return dict(zip(levels.tolist(), cycles, strict=True))

    by_level: dict[int, LevelCycle] = {}
    on_progress(0)
    for tile in each_tile(policy, config, play):
        by_level |= tile
        on_progress(len(by_level))
    cycles = by_level.values()
    statuses, closed = Counter(c.status for c in cycles), [c for c in cycles if c.period]
    summary: dict[str, Any] = {name: statuses[name] / len(cycles) for name in get_args(Status)}
    for name in _MEASURES:
        values = [getattr(cycle, name) for cycle in closed]
        summary[f"median_{name}"] = float(np.median(values)) if closed else None
    return CycleStudy(
        levels=len(cycles),
        solves=sum(c.solves for c in cycles) / len(cycles),
        spans_episodes=sum((c.episodes or 0) > 1 for c in cycles) / len(cycles),
        by_level=by_level,
        **summary,
    )


def examples(
    policy: RunPolicy, config: AnalyzeConfig, study: CycleStudy
) -> list[dict[str, NDArray[Any]]]:
    """For `paths_and_loops`: the first levels tried that have a cycle, solving ones first."""
    closed = [(level, cycle) for level, cycle in study.by_level.items() if cycle.period]
    chosen = sorted(closed, key=lambda pair: not pair[1].solves)[:EXAMPLES]
    return [_example(policy, config, level, cycle) for level, cycle in chosen]


def _start(agent: Agent, policy: RunPolicy, config: AnalyzeConfig, levels: Integers) -> Loop:
    return Loop(agent, make_env(config.env), levels, forget_failures=policy.forgets_failures)


def _example(
    policy: RunPolicy, config: AnalyzeConfig, level: int, cycle: LevelCycle
) -> dict[str, NDArray[Any]]:
    env = make_env(config.env)
    loop = Loop(Agent(policy), env, np.array([level]), forget_failures=policy.forgets_failures)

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
    center = basis.mean(0)
    axes = np.linalg.svd(basis - center, full_matrices=False).Vh[:2]
    plane = np.pad(axes, ((0, 2 - len(axes)), (0, 0))).T
    return {
        "level": np.array(level),
        "walls": env.walls()[0],
        "goal": env.goal()[0],
        "shortest": env.shortest()[0],
        "first_path": first[0][0],
        "last_path": last[-1][0],
        "states": states,
        "approach": (approach - center) @ plane,
        "loop": (states - center) @ plane,
    }
