"""Agents side by side on the same levels: scores, loops, and the alignment of their manifolds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from scipy.linalg import orthogonal_procrustes

from rayexp.analysis.alignment import Side, Split, identical_rows
from rayexp.analysis.projection import projection
from rayexp.analysis.verdicts import Claim, Estimate, Verdict, mean_of
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.drives import Driver
from rayexp.studies.alignment import MIN_PATHS, UNTRAINED, Spectrum
from rayexp.studies.evaluation import evaluate_policy
from rayexp.studies.examples import EXAMPLES
from rayexp.studies.harvest import harvest_tile
from rayexp.studies.needs import qualified
from rayexp.studies.shard_files import matrix
from rayexp.studies.subject import Arrays, Study, Subject, summarized
from rayexp.study_config import EvaluateConfig

_PHASES, _SHORTEST_DRAWN = 120, 8


@dataclass(frozen=True)
class Contender:
    """`score` is `final_spl` on the maze, and `mean_return` elsewhere."""

    name: str
    core: str
    score: float
    standard_error: float
    validated: Estimate
    median_period: float | None


@dataclass(frozen=True)
class Pair:
    """Over the `levels` where both have a cycle, in `groups`. With too few, the rest is empty."""

    first: str
    second: str
    same_core: bool
    levels: int
    groups: int
    same_actions: float | None
    held_out: list[float]
    mean_held_out: float | None
    untrained: float | None


@dataclass(frozen=True)
class Comparison(Study):
    """The last two are means of `mean_held_out`, over pairs with the same core and with others."""

    levels: int
    agents: list[Contender]
    pairs: list[Pair]
    same_core: float | None
    other_core: float | None


class Entrant(NamedTuple):
    name: str
    core: str
    subject: Subject


def compare_agents(entrants: Sequence[Entrant]) -> Comparison:
    first = entrants[0].subject
    count, tables = first.config.levels, []
    for name, _, subject in entrants:
        tiles = subject.tiles(name, count, partial(harvest_tile, subject))
        tables.append(pa.concat_tables(tiles).drop_columns("state").combine_chunks())
    pairs, verdicts, arrays = [], [], Arrays()
    for (one, mine), (other, theirs) in combinations(zip(entrants, tables, strict=True), 2):
        pair, verdict = _pair(one, other, mine, theirs)
        pairs.append(pair)
        verdicts.append(verdict)
    for k, level in enumerate(_drawn_levels(tables)):
        arrays |= {f"{k}/level": np.array(level), f"{k}/loops": _loops(entrants, level)}

    def mean(same: bool) -> float | None:
        alike = (pair.mean_held_out for pair in pairs if pair.same_core == same)
        return summarized(np.mean, np.array([value for value in alike if value is not None]))

    agents = [_contender(*each) for each in zip(entrants, tables, strict=True)]
    found = Comparison(
        count, agents, pairs, mean(True), mean(False), verdicts=verdicts, arrays=arrays
    )
    return qualified(first, found)


def _contender(entrant: Entrant, cycles: pa.Table) -> Contender:
    config = entrant.subject.config
    once = {} if config.maze else {"episodes": 1}
    scores = evaluate_policy(entrant.subject.policy, EvaluateConfig.like(config, **once))
    key = "final_spl" if config.maze else "mean_return"
    validated = mean_of(np.arange(config.levels) < len(cycles))
    period = summarized(np.median, cycles["period"].to_numpy())
    return Contender(
        *entrant[:2], getattr(scores, key), scores.standard_error[key], validated, period
    )


def _pair(one: Entrant, other: Entrant, *tables: pa.Table) -> tuple[Pair, Verdict]:
    """Levels on which either agent acts alike stay on one side of the split."""
    claim = Claim(
        f"{one.name} and {other.name} share a manifold", "Mean held-out correlation", unit="paths"
    )
    _, *rows = np.intersect1d(*(table["level"].to_numpy() for table in tables), return_indices=True)
    both = [table.take(picked) for table, picked in zip(tables, rows, strict=True)]
    known: dict[bytes, int] = {}
    keys = np.array(
        [[known.setdefault(a.tobytes(), len(known)) for a in t["actions"].to_numpy()] for t in both]
    )
    groups = identical_rows(*keys[..., None]) if keys.size else np.empty(0, np.int64)
    counts: Any = one.name, other.name, one.core == other.core, len(groups), len(set(groups))
    counts += (summarized(np.mean, keys[0] == keys[1]),)
    if len(set(groups)) < MIN_PATHS:
        return Pair(*counts, [], None, None), claim.untested(len(set(groups)))  # type: ignore[call-arg]
    settings, random = one.subject.config.alignment, one.subject.random()
    split, modes = Split.of(groups, random), settings.modes
    trained, untrained = (
        [Side.of(matrix(table[column]), split, settings.neural_components) for table in both]
        for column in ("centroid", "untrained_centroid")
    )
    found = Spectrum(trained[0], trained[1], split, modes)
    crossed = (Spectrum(trained[k], untrained[1 - k], split, modes).mean for k in (0, 1))
    control, null = (
        max(crossed, key=lambda mean: mean.value),
        found.held.permuted(random)[0].sum(1) / modes,
    )
    controls = {UNTRAINED: control, "permutation": Estimate.of(null.mean(), null)}
    pair = Pair(*counts, found.values.tolist(), found.mean.value, control.value)  # type: ignore[call-arg]
    return pair, claim.judge(found.mean, controls, found.held.groups)


def _drawn_levels(tables: Sequence[pa.Table]) -> list[int]:
    """The first on which every agent has a cycle. Long cycles of equal periods go first."""
    periods = [
        dict(zip(t["level"].to_pylist(), t["period"].to_pylist(), strict=True)) for t in tables
    ]
    common = {level: [each.get(level, 0) for each in periods] for level in periods[0]}
    shared = {level: found for level, found in common.items() if min(found)}
    return sorted(
        shared, key=lambda n: (min(shared[n]) < _SHORTEST_DRAWN, len(set(shared[n])) > 1)
    )[:EXAMPLES]


def _loops(entrants: Sequence[Entrant], level: int) -> np.ndarray:
    """`[agents, phases, 3]` from an episode's start, at one size, each turned onto the first."""
    loops, phases = list[np.ndarray](), np.linspace(0, 1, _PHASES + 1)
    for _, _, subject in entrants:
        agent, levels = Agent(subject.trained()), np.array([level])
        if not (orbit := subject.orbits(agent, levels)[0]):  # rounding differs with the batch
            loops.append(np.zeros((len(phases), 3)))
            continue
        states = Driver(agent.policy, [orbit.drive]).unroll(torch.from_numpy(orbit.state), 0)
        memory = states[:, agent.policy.core.memory].numpy(force=True)
        steps = np.arange(len(memory)) / len(memory)
        loop = np.column_stack(
            [np.interp(phases, steps, c, period=1) for c in projection(memory, 3)(memory).T]
        )
        loop /= np.sqrt(np.mean(loop**2)) or 1
        loops.append(loop @ orthogonal_procrustes(loop, loops[0])[0] if loops else loop)
    return np.array(loops)
