"""What every analysis starts from, and the form of what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis.harvest import Orbit, Start, find_orbits
from rayexp.analysis.verdicts import Verdict
from rayexp.config import AnalyzeConfig
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Integers, Loop, Trials
from rayexp.custom_models.vision import FrameEncoder, Sight
from rayexp.envs.encoded_procgen import EncodedProcgen
from rayexp.envs.game_tree import GameTree
from rayexp.envs.procgen import Procgen
from rayexp.policies import RunPolicy, device_here, make_env, untrained_policy
from rayexp.progress import progress
from rayexp.studies.tiles import each_tile

Arrays = dict[str, NDArray[Any]]

# An agent plays one tile on one thread, and what it has seen goes when it does.
_TREES: WeakKeyDictionary[Agent, GameTree] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Study:
    """An analysis's result. `arrays` are the measurements behind its figures."""

    verdicts: list[Verdict]
    arrays: dict[str, Any] = field(repr=False, compare=False)


@dataclass
class Subject:
    """A policy, with the settings of its analyses. It is small, and is sent to workers.

    On Procgen the trained encoder counts as part of the environment: the `trained` and `untrained`
    networks both read its features.
    """

    policy: RunPolicy
    config: AnalyzeConfig

    def __post_init__(self) -> None:
        # Drawn here, once: its weights come from torch's global generator, which threads share.
        self._control = untrained_policy(self.policy.config, self.config.untrained_scale)

    @property
    def device(self) -> str:
        return device_here(self.config)

    def trained(self) -> RunPolicy:
        return self.policy.on_features().to(self.device)

    def untrained(self) -> RunPolicy:
        return self._control.on_features().to(self.device)

    def starter(self, agent: Agent, *, strict: bool = False) -> Start:
        """A function that begins fresh trials of `agent` on the levels given.

        With `strict`, `orbits.unsolved` doesn't apply.
        """

        def start(levels: Integers) -> Loop:
            env: Trials = make_env(self.config.env)
            if isinstance(env, Procgen) and isinstance(self.policy.encoder, FrameEncoder):
                if agent not in _TREES:
                    sight = Sight(deepcopy(self.policy.encoder).to(self.device))
                    _TREES[agent] = GameTree(env.game, env.mode, sight)
                env = EncodedProcgen(env, _TREES[agent], self.config.orbits.unsolved and not strict)
            return Loop(agent, env, levels, forget_failures=self.policy.forgets_failures)

        return start

    @property
    def closing(self) -> dict[str, Any]:
        """The keywords of `settle`."""
        return self.config.orbits.model_dump(include={"tolerance", "max_steps"})

    def orbits(
        self, agent: Agent, levels: Integers, loop: Loop | None = None
    ) -> list[Orbit | None]:
        limits: dict[str, Any] = {"max_period": self.config.cycles.max_period}
        limits["patience"] = self.config.orbits.patience if self.config.game else None
        return find_orbits(self.starter(agent), levels, loop, **limits, **self.closing)

    def lasting(self, agent: Agent, levels: Integers) -> Integers:
        """Without those that end after one step whatever the action."""
        return levels[~self.starter(agent)(levels).env.one_step()]

    def random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, *purpose])

    def tiles[Result](
        self, title: str, count: int, play: Callable[[Agent, Integers], Result]
    ) -> list[Result]:
        """`play(agent, levels)` for each tile of the first `count` levels, showing progress."""
        results, done = [], 0
        with progress(title, "levels") as show:
            show(0, 0, "")
            for size, result in each_tile(
                self.trained(), self.config, partial(_sized, play), count
            ):
                results.append(result)
                done += size
                show(done / count, done, "")
        return results


def _sized[Result](
    play: Callable[[Agent, Integers], Result], agent: Agent, levels: Integers
) -> tuple[int, Result]:
    return len(levels), play(agent, levels)


def joined(parts: Iterable[Mapping[str, Any]]) -> Arrays:
    """Each name's arrays, end to end."""
    lists: dict[str, list[Any]] = {}
    for part in parts:
        for name, values in part.items():
            lists.setdefault(name, []).append(values)
    return {name: np.concatenate(values) for name, values in lists.items()}


def summarized(statistic: Callable[[Any], Any], values: NDArray[Any]) -> float | None:
    """None if there are no values."""
    return float(statistic(values)) if values.size else None
