"""What every analysis starts from, and the form of what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis.harvest import Orbit, Start, find_orbits
from rayexp.analysis.verdicts import Verdict
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.kernels.threads import one_torch_thread
from rayexp.custom_models.loop import Actions, Integers, Loop, Trials, best
from rayexp.custom_models.vision import FrameEncoder, Sight
from rayexp.envs.encoded_procgen import EncodedProcgen
from rayexp.envs.game_tree import GameTree
from rayexp.envs.levels import pick_levels
from rayexp.envs.procgen import Procgen
from rayexp.envs.replayed import Replayed
from rayexp.envs.seats import Memo
from rayexp.policies import TaskPolicy, device_here, untrained_policy
from rayexp.progress import progress
from rayexp.studies.tiles import each_tile
from rayexp.study_config import AnalyzeConfig

Arrays = dict[str, NDArray[Any]]

_CHECKED_LEVELS, _CHECKED_STEPS = 8, 1000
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

    A trained frame encoder counts as part of the environment: the `trained` and `untrained`
    networks both read its features.
    """

    policy: TaskPolicy
    config: AnalyzeConfig

    def __post_init__(self) -> None:
        # Drawn here, once: its weights come from torch's global generator, which threads share.
        self._control = untrained_policy(self.policy, self.config.untrained_scale)
        self._memo = Memo()

    @property
    def device(self) -> str:
        return device_here(self.config)

    def trained(self) -> TaskPolicy:
        return self.policy.on_features().to(self.device)

    def untrained(self) -> TaskPolicy:
        return self._control.on_features().to(self.device)

    def starter(self, agent: Agent, *, strict: bool = False) -> Start:
        """A function that begins fresh trials of `agent` on the levels given.

        With `strict`, `orbits.unsolved` doesn't apply.
        """

        def start(levels: Integers) -> Loop:
            env: Trials = self._env(self._memo if self.config.gym and self.replays else None)
            if isinstance(env, Procgen) and (sight := self._sight):
                if agent not in _TREES:
                    _TREES[agent] = GameTree(env.game, env.mode, sight())
                env = EncodedProcgen(env, _TREES[agent], self.config.orbits.unsolved and not strict)
            return Loop(agent, env, levels, forget_failures=self.policy.forgets_failures)

        return start

    @cached_property
    def replays(self) -> bool:
        """Whether levels repeat exactly under the agent's actions, and under random ones."""
        levels = pick_levels(self.config.split, _CHECKED_LEVELS, self.config.seed)
        played, again = self._mixed_play(levels), self._env(None)
        # On environments that have been used, and in another order, in case they share anything.
        again.start(levels[::-1])
        return all(np.array_equal(_played(again, a[::-1])[::-1], seen) for a, seen in played)

    @one_torch_thread()
    def _mixed_play(self, levels: Integers) -> list[tuple[Actions, NDArray[Any]]]:
        env, random = cast(Replayed, self._env(None)), self.random()
        loop = Loop(Agent(self.trained()), env, levels, forget_failures=False)
        lucky, played = np.arange(len(levels)) % 2 > 0, []
        for _ in range(min(2 * env.longest, _CHECKED_STEPS)):
            readings = loop.agent.step(loop.state, env.observation, loop.active)
            actions = best(readings[:, : env.action_count], env.continuous)
            actions[lucky] = env.random_actions(random, int(lucky.sum()))
            played.append((actions, _played(env, actions)))
        return played

    @property
    def action_tolerance(self) -> float:
        return self.config.orbits.action_tolerance if self.policy.continuous else 0.0

    @property
    def _sight(self) -> Callable[[], Sight] | None:
        if isinstance(encoder := self.policy.encoder, FrameEncoder):
            return lambda: Sight(deepcopy(encoder).to(self.device))
        return None

    def _env(self, memo: Memo | None) -> Trials:
        seeing = {"sight": self._sight()} if self._sight and self.config.gym else {}
        return self.policy.make_env(self.config.env, memo=memo, **seeing)

    @property
    def closing(self) -> dict[str, Any]:
        """The keywords of `settle`."""
        return self.config.orbits.model_dump(include={"tolerance", "max_steps"})

    def orbits(
        self, agent: Agent, levels: Integers, loop: Loop | None = None
    ) -> list[Orbit | None]:
        limits: dict[str, Any] = {"max_period": self.config.cycles.max_period}
        limits["action_tolerance"] = self.action_tolerance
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


def _played(env: Trials, actions: Actions) -> NDArray[Any]:
    outcome = env.step(actions, np.ones(len(actions), bool))
    return np.column_stack([*outcome, env.observation, env.position()])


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
