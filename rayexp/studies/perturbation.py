"""The `perturbation` analysis: kicks to the hidden state and to the agent's position."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch

from rayexp.analysis.harvest import Orbit
from rayexp.analysis.projection import projection
from rayexp.analysis.recovery import NEVER, Kick, kick, median_time
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.drives import Driver
from rayexp.custom_models.loop import Integers
from rayexp.studies.subject import Arrays, Study, Subject, joined, summarized

_RETURNED = "Share of kicks that end on the same cycle"
_CLAIMS = {
    "hidden": Claim("The cycle recovers from a kick to the hidden state", _RETURNED),
    "environment": Claim("The cycle recovers when the agent is moved", _RETURNED),
}


@dataclass(frozen=True)
class KickOutcome:
    """Shares of all kicks. A median counts those that never recover, and is None if it is one."""

    returned: float | None
    path_recovered: float | None
    state_recovered: float | None
    median_path_time: float | None
    median_state_time: float | None


@dataclass(frozen=True)
class PerturbationStudy(Study):
    levels: int
    cycles: int
    hidden: KickOutcome
    environment: KickOutcome


def study_perturbation(subject: Subject) -> PerturbationStudy:
    settings = subject.config.perturbation
    count, options = settings.count(subject.config), settings.model_dump(exclude={"levels"})

    def play(agent: Agent, levels: Integers) -> tuple[Arrays, Arrays] | None:
        orbits = [orbit for orbit in subject.orbits(agent, levels) if orbit]
        if not orbits:
            return None
        # The first orbit is the one that is drawn, so one of the median period goes there.
        typical = np.argsort([len(orbit.drive) for orbit in orbits], kind="stable")[
            len(orbits) // 2
        ]
        orbits.insert(0, orbits.pop(typical))
        trials = [orbit for orbit in orbits for _ in range(settings.kicks)]
        random, start = subject.random(int(levels[0])), subject.starter(agent)
        measured: Arrays = {"level": np.array([orbit.level for orbit in orbits])}
        traces = {}
        for kind in get_args(Kick):
            found = kick(start, orbits, kind, random, **options)
            ends = subject.orbits(agent, np.array([o.level for o in trials]), found.loop)
            by_kick = {
                "returned": np.array([o.same_as(end) for o, end in zip(trials, ends, strict=True)]),
                "distance": found.distance,
                "path_time": found.path_time,
                "state_time": found.state_time,
            }
            for name, values in by_kick.items():
                measured[f"{kind}/{name}"] = values.reshape(len(orbits), -1, *values.shape[1:])
            traces[kind] = found.trace
        return measured, _example(agent, orbits[0], traces) | {"times": found.times}

    tiles = [tile for tile in subject.tiles("Perturbation", count, play) if tile]
    arrays = joined(measured for measured, _ in tiles) | (tiles[0][1] if tiles else {})
    outcomes, verdicts = {}, []
    for kind, claim in _CLAIMS.items():
        returned, path, state = (
            arrays.get(f"{kind}/{name}", np.empty((0, 1)))
            for name in ("returned", "path_time", "state_time")
        )
        outcomes[kind] = KickOutcome(
            returned=summarized(np.mean, returned),
            path_recovered=summarized(np.mean, path != NEVER),
            state_recovered=summarized(np.mean, state != NEVER),
            median_path_time=median_time(path),
            median_state_time=median_time(state),
        )
        verdicts.append(claim.judge_means(returned.mean(1), {"half": 0.5}))
    cycles = len(arrays.get("level", ()))
    return PerturbationStudy(count, cycles, **outcomes, verdicts=verdicts, arrays=arrays)


def _example(agent: Agent, orbit: Orbit, traces: Arrays) -> Arrays:
    """The cycle and its kicked trajectories, on the cycle's own components (Figure 13)."""
    memory = agent.policy.core.memory
    states = Driver(agent.policy, [orbit.drive]).unroll(torch.from_numpy(orbit.state), 0)
    cycle = states[:, memory].numpy(force=True)
    kicked = {kind: trace[..., memory] for kind, trace in traces.items()}
    # A cycle of three steps or fewer doesn't span three dimensions.
    fitted = cycle if len(cycle) > 3 else np.concatenate([cycle, *kicked["hidden"]])
    project = projection(fitted, 3)
    drawn = {f"{kind}/trace": project(trace) for kind, trace in kicked.items()}
    return drawn | {"loop": project(cycle), "example_level": np.array(orbit.level)}
