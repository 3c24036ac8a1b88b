"""The `cycles` analysis: where a policy's closed loop ends up, on each of many levels."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_args

import numpy as np

from rayexp.analysis.closed_loop import LevelCycle, closed_loop_cycles
from rayexp.analysis.cycles import Status
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Integers
from rayexp.errors import InputError
from rayexp.studies.examples import examples
from rayexp.studies.subject import Study, Subject, summarized

_MEASURES = "period", "closure_error", "transient", "action_transient"
_SETTLES = Claim("Most levels end in a limit cycle that solves them", "Share of levels that do")
REPEATS = Claim("Most levels end in a limit cycle", "Share of levels that do")


@dataclass(frozen=True)
class CycleStudy(Study):
    """Shares are of all `levels` tried. Medians are over those that closed, or None if none did.

    `one_step` more levels were left out, because they end at once whatever the action.
    """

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
    one_step: int = 0


def study_cycles(subject: Subject) -> CycleStudy:
    def play(agent: Agent, levels: Integers) -> list[tuple[int, LevelCycle, LevelCycle]]:
        trained, untrained = (
            level_cycles(subject, player, levels) for player in (agent, Agent(subject.untrained()))
        )
        return [(level, cycle, untrained[level]) for level, cycle in trained.items()]

    rows = [r for tile in subject.tiles("Cycles", subject.config.levels, play) for r in tile]
    if not rows:
        raise InputError(f"All levels={subject.config.levels} end after one step. Ask for more.")
    by_level = {level: cycle for level, cycle, _ in rows}
    cycles = by_level.values()
    statuses, closed = Counter(c.status for c in cycles), [c for c in cycles if c.period]
    summary: dict[str, Any] = {name: statuses[name] / len(cycles) for name in get_args(Status)}
    for name in _MEASURES:
        values = np.array([getattr(cycle, name) for cycle in closed])
        summary[f"median_{name}"] = summarized(np.median, values)
    solves, control = np.array([[cycle.solves, untrained.solves] for _, cycle, untrained in rows]).T
    verdict = _SETTLES.judge_means(solves, {"half": 0.5, "untrained network": control})
    if (gym := subject.config.gym) and gym.solved == "any":
        verdict = REPEATS.judge_means(solves, {"half": 0.5})
        verdict = replace(verdict, note=f"So do {control.mean():.0%} with an untrained network.")
    if gym and gym.memory == "cleared":
        verdict = replace(verdict, note="Episodes therefore repeat by construction.")
    return CycleStudy(
        levels=len(cycles),
        solves=float(solves.mean()),
        spans_episodes=sum((c.episodes or 0) > 1 for c in cycles) / len(cycles),
        untrained_solves=float(control.mean()),
        by_level=by_level,
        one_step=subject.config.levels - len(cycles),
        **summary,
        verdicts=[verdict],
        arrays=examples(subject, by_level),
    )


def level_cycles(subject: Subject, agent: Agent, levels: Integers) -> dict[int, LevelCycle]:
    """For each level that lasts more than one step."""
    if not (levels := subject.lasting(agent, levels)).size:
        return {}
    start = partial(subject.starter(agent, strict=True), levels)
    limits = subject.config.cycles.model_dump()
    cycles = closed_loop_cycles(start, **limits, action_tolerance=subject.action_tolerance)
    return dict(zip(levels.tolist(), cycles, strict=True))
