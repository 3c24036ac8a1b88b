"""The analyses that need no cycle: `fixed_points`, and the Lyapunov `spectrum`."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, batched

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayexp.analysis.fixed_points import FixedPoints, fixed_points
from rayexp.analysis.lyapunov import exponents_along
from rayexp.analysis.projection import projection
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.cores import Core
from rayexp.custom_models.kernels.threads import one_torch_thread
from rayexp.envs.levels import pick_levels
from rayexp.policies import TaskPolicy
from rayexp.progress import progress
from rayexp.studies.subject import Study, Subject
from rayexp.studies.tiles import on_threads

_VISITS = 16, 200  # levels and steps from which starts are drawn
_SEARCH_WORK, _STARTS = 2**27, (6, 128)  # the cube of the size for each start; least and most
_WHOLE, _LEADING = 128, 32  # above this size, a spectrum has only its leading exponents
_DRAWN_STATES = 2000

_CONTRACTS = Claim("The memory is not chaotic", "Mean largest Lyapunov exponent", below=True)


@dataclass(frozen=True)
class Held:
    """The points under one observation, which is that `share` of all. The mean one's is None.

    `distance` is the median from a visited state to the nearest point, as a share of the visited
    states' spread.
    """

    share: float | None
    fixed: int
    stable: int
    slow: int
    unfinished: int
    untrained_stable: int
    distance: float | None


@dataclass(frozen=True)
class FixedPointStudy(Study):
    """`most_stable` is the most stable points under any one of `inputs`."""

    starts: int
    most_stable: int
    inputs: list[Held]


@dataclass(frozen=True)
class SpectrumStudy(Study):
    """`exponents` are means over `levels`, per step. `size` is the length of a whole spectrum."""

    levels: int
    size: int
    exponents: list[float]
    untrained_exponents: list[float]
    largest: float
    positive: int


def study_fixed_points(subject: Subject) -> FixedPointStudy:
    settings, random = subject.config.fixed_points, subject.random()
    states, seen = (part.flatten(0, 1) for part in _visits(subject, *_VISITS))
    count = settings.starts or int(np.clip(_SEARCH_WORK // states.shape[1] ** 3, *_STARTS))
    values, times = seen.unique(dim=0, return_counts=True)
    common = [k for k in times.argsort(descending=True, stable=True) if times[k] > _VISITS[0]]
    held: list[tuple[Tensor, float | None]] = [(seen.mean(0), None)]
    held += [(values[k], int(times[k]) / len(seen)) for k in common[: settings.inputs - 1]]

    visited = states[random.permutation(len(states))[:_DRAWN_STATES]]
    starts = states[random.integers(len(states), size=count)]
    starts += (
        0.1 * states.std(0) * torch.from_numpy(random.standard_normal(starts.shape)).to(starts)
    )
    project, spread = projection(visited.numpy(force=True), 2), visited.var(0).sum().sqrt()
    arrays, inputs = {"visited": project(visited.numpy(force=True))}, []
    networks = subject.trained, subject.untrained

    def search(job: tuple[Tensor, TaskPolicy]) -> FixedPoints:
        observation, policy = job
        return fixed_points(partial(_advance, policy.core), starts, policy.encoder(observation))

    jobs = [(seen, network().double()) for seen, _ in held for network in networks]
    searches = batched(on_threads(search, jobs, subject.config.workers), 2, strict=True)
    with progress("Fixed points", "inputs") as show:
        for k, ((observation, share), (found, control)) in enumerate(
            zip(held, searches, strict=True)
        ):
            show((k + 1) / len(held), k + 1, "")
            gaps = torch.cdist(visited, found.states)
            near = float(gaps.amin(1).median() / spread) if gaps.numel() and spread > 0 else None
            kinds = found.fixed, found.stable, ~found.fixed, found.unfinished, control.stable
            inputs.append(Held(share, *(int(np.sum(kind)) for kind in kinds), near))  # type: ignore[call-arg]
            points = found.states.numpy(force=True)
            own = {"states": points, "points": project(points), "speed": found.speed}
            own |= {"fixed": found.fixed, "stable": found.stable}
            own |= {"eigenvalues": found.eigenvalues, "input": observation.numpy(force=True)}
            arrays |= {f"{k}/{name}": values for name, values in own.items()}
    most = max(each.stable for each in inputs)
    return FixedPointStudy(count, most, inputs, verdicts=[], arrays=arrays)


def study_spectrum(subject: Subject) -> SpectrumStudy:
    settings, size = subject.config.spectrum, subject.policy.core.state_size
    levels, spare = settings.count(subject.config), settings.steps // 4
    count = min(settings.exponents or (size if size <= _WHOLE else _LEADING), size)
    seen = _visits(subject, levels, settings.steps + 2 * spare)[1]

    def measure(policy: TaskPolicy) -> NDArray[np.float64]:
        """Under the trained agent's observations. A cleared state would not be a trajectory."""
        inputs, step = policy.double().encoder(seen), partial(_advance, policy.core)
        states = torch.stack([*accumulate(inputs[:-1], step, initial=policy.initial_state(levels))])
        return exponents_along(step, states[spare:], inputs[spare:], count, spare)

    found = on_threads(measure, (subject.trained(), subject.untrained()), subject.config.workers)
    arrays = dict(zip(("exponents", "untrained"), found, strict=True))
    means = arrays["exponents"].mean(0)
    return SpectrumStudy(
        levels=levels,
        size=size,
        exponents=means.tolist(),
        untrained_exponents=arrays["untrained"].mean(0).tolist(),
        largest=float(means[0]),
        positive=int(np.sum(means > 0)),
        verdicts=[_CONTRACTS.judge_means(arrays["exponents"][:, 0], {"neutral": 0})],
        arrays=arrays,
    )


def _advance(core: Core, state: Tensor, inputs: Tensor) -> Tensor:
    return core(state, inputs)[1]


@one_torch_thread()
def _visits(subject: Subject, count: int, steps: int) -> tuple[Tensor, Tensor]:
    """In play, `[steps, levels, ...]` states and the observations that they then receive."""
    levels = pick_levels(subject.config.split, count, subject.config.seed)
    loop, states, seen = subject.starter(Agent(subject.trained()))(levels), [], []
    for _ in range(steps):
        states.append(loop.state.double().clone())
        seen.append(torch.tensor(loop.env.observation).to(states[0]))
        loop.step()
    return torch.stack(states), torch.stack(seen)
