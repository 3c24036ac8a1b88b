"""Chooses the loops of a gallery. Agents that share a task are shown on the same levels."""

from collections import Counter
from collections.abc import Sequence

from rayexp.analysis.closed_loop import LevelCycle
from rayexp.custom_models.agent import Agent
from rayexp.envs.levels import pick_levels
from rayexp.studies.cycles import level_cycles
from rayexp.studies.examples import EXAMPLES, example, interest
from rayexp.studies.subject import Arrays, Subject
from rayexp.studies.tiles import on_threads


def gallery_rows(subjects: Sequence[Subject], kicked: bool) -> list[list[Arrays | None]]:
    """For each agent, an example on each chosen level, or None if it has no cycle there.

    Levels are ranked by the agents that have a cycle on them, and solving cycles count most.
    """

    def cycles(subject: Subject) -> dict[int, LevelCycle]:
        config = subject.config
        levels = pick_levels(config.split, config.levels, config.seed)
        return level_cycles(subject, Agent(subject.trained()), levels)

    found = list(on_threads(cycles, subjects, subjects[0].config.workers))
    rows = []
    for subject, own in zip(subjects, found, strict=True):
        votes = Counter[int]()
        for other, theirs in zip(subjects, found, strict=True):
            if other.config.env == subject.config.env:
                for level, cycle in theirs.items():
                    votes[level] += 2 * interest(subject, cycle) + bool(cycle.period)
        kicks = subject.config.perturbation.kicks * kicked
        rows.append(
            [
                example(subject, level, own[level], kicks) if own[level].period else None
                for level, _ in votes.most_common(EXAMPLES)
            ]
        )
    return rows
