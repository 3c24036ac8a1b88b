"""The `injection` analysis: what an agent does when it is handed all or part of a memory."""

from dataclasses import dataclass

import numpy as np
import torch

from rayexp.analysis.harvest import on_orbits
from rayexp.analysis.injection import canonical_basis, edited
from rayexp.analysis.recovery import NEVER, Pace, median_time
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Integers
from rayexp.studies.alignment import MIN_PATHS
from rayexp.studies.harvest import harvest
from rayexp.studies.shard_files import ShardFiles
from rayexp.studies.subject import Arrays, Study, Subject, joined

CONDITIONS = {
    "cold": "cold start",
    "full": "whole state",
    "keep_top": "top modes kept",
    "remove_top": "top modes removed",
    "keep_random": "random subspace kept",
    "remove_random": "random subspace removed",
    "donor": "donor from another level",
}
_TIME = "Mean steps to converge"
# Each claim is about one condition, and has others as its controls.
_CLAIMS = {
    "full": Claim(
        "A cycle's state holds its level's solution", f"{_TIME} (0 by construction)", below=True
    ),
    "keep_top": Claim("The aligned modes alone speed up adaptation", _TIME, below=True),
    "remove_top": Claim("The memory needs its aligned modes", _TIME),
}
_CONTROLS = {
    "full": ("cold", "donor"),
    "keep_top": ("cold", "donor", "keep_random"),
    "remove_top": ("full", "remove_random"),
}


@dataclass(frozen=True)
class Condition:
    """Medians count the trials that `never` converge, and are None if they fall on one."""

    median_convergence: float | None
    median_first_goal: float | None
    never: int


@dataclass(frozen=True)
class InjectionStudy(Study):
    """Each condition has `trials` trials. There are none if the harvest gave too few paths."""

    levels: int
    trials: int
    basis_cycles: int
    basis_rank: int
    conditions: dict[str, Condition]


def study_injection(subject: Subject, files: ShardFiles) -> InjectionStudy:
    settings, aligned = subject.config.injection, subject.config.alignment
    count, cycles = settings.count(subject.config), harvest(subject, files, "state")
    arrays, rank = Arrays(), 0
    if len(cycles.paths) >= MIN_PATHS:
        fields = cycles.fields(aligned.radius, aligned.norm)
        basis = canonical_basis(cycles.vectors["state"], fields, aligned.components)
        memory, rank = subject.policy.core.memory, basis.rank

        def play(agent: Agent, levels: Integers) -> Arrays:
            orbits = [orbit for orbit in subject.orbits(agent, levels) if orbit]
            if not orbits:
                return {}
            random, start = subject.random(int(levels[0])), subject.starter(agent)
            own = np.stack([orbit.state[memory] for orbit in orbits])
            donors = cycles.vectors["state"][random.integers(len(cycles.group), size=len(own))]
            memories = {"full": own, "donor": donors} | edited(own, basis, aligned.modes, random)
            measured = {"level": np.array([orbit.level for orbit in orbits])}
            for name in CONDITIONS:
                loop = start(measured["level"]) if name == "cold" else on_orbits(start, orbits)
                if name != "cold":
                    loop.state[:, memory] = torch.from_numpy(memories[name]).to(loop.state)
                pace = Pace(loop, orbits)
                for _ in range(settings.steps):
                    pace.step()
                measured[f"{name}/convergence"] = pace.convergence
                measured[f"{name}/first_goal"] = pace.first_goal
            return measured

        arrays = joined(subject.tiles("Injection", count, play))

    conditions, capped = {}, {}
    for name in CONDITIONS if arrays else ():
        times, first = arrays[f"{name}/convergence"], arrays[f"{name}/first_goal"]
        never = times == NEVER
        conditions[name] = Condition(median_time(times), median_time(first), int(never.sum()))
        capped[name] = np.where(never, settings.steps, times)
    verdicts = [
        claim.judge_means(capped[name], {CONDITIONS[c]: capped[c] for c in _CONTROLS[name]})
        if arrays
        else claim.untested()
        for name, claim in _CLAIMS.items()
    ]
    trials = len(arrays.get("level", ()))
    return InjectionStudy(
        count, trials, len(cycles.group), rank, conditions, verdicts=verdicts, arrays=arrays
    )
