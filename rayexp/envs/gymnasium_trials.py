"""Any Gymnasium environment as a batch of trials. A level is the seed of its `reset`."""

import weakref
from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env
from numpy.typing import NDArray

from rayexp.custom_models.loop import Actions, Flags, Floats, Integers, Outcome
from rayexp.custom_models.spaces import Spaces
from rayexp.envs.replayed import ENDED, REWARD, Replayed
from rayexp.envs.seats import Memo, Node, Seat
from rayexp.errors import InputError
from rayexp.references import imported, is_given, name_of

DEFAULT_TIMEOUT = 10_000  # for an environment that states no limit of its own
_SOLVED: dict[str, Callable[[float, bool, dict[str, Any]], Any]] = {
    "any": lambda reward, terminated, info: True,
    "terminated": lambda reward, terminated, info: terminated,
    "truncated": lambda reward, terminated, info: not terminated,
    "rewarded": lambda reward, terminated, info: reward > 0,
    "success": lambda reward, terminated, info: info.get("is_success", info.get("success")),
}

Factory = Callable[[], Any]


class GymnasiumTrials(Replayed):
    """With `feedback`, a row goes on with the last action, the reward and whether that ended.

    `solved` says which endings count as such. `encode` is applied to each new observation.
    """

    observation: Floats

    def __init__(
        self,
        id: str,
        timeout: int | None = None,
        feedback: bool = True,
        memory: str = "kept",
        solved: str = "any",
        position: str | None = None,
        *,
        framed: bool = False,
        encode: Callable[[Floats], Floats] = np.asarray,
        memo: Memo | None = None,
    ) -> None:
        self._factory, self._lent = _factory(id), list[Env[Any, Any]]()
        self._spare = _spare(self._factory)
        weakref.finalize(self, self._spare.extend, self._lent)
        self._spare.append(first := self._take())
        self.spaces = spaces = Spaces(first.observation_space, first.action_space, framed)
        self.action_count, self.continuous = spaces.action_count, spaces.continuous
        self.limit: int | None = first.spec and first.spec.max_episode_steps  # type: ignore[assignment]
        self.longest = timeout or self.limit or DEFAULT_TIMEOUT
        self.feedback = self.rewards_are_seen = feedback
        self.forgetful, self.memo = memory == "cleared", memo
        self._solved, self._encode, self._locate = _SOLVED[solved], encode, _locator(position)
        self._width = len(encode(np.zeros(spaces.size, np.float32)))
        self.observation_size = self._width + feedback * (self.action_count + 2)

    def borrow(self) -> Env[Any, Any]:
        """A real environment, until these trials are dropped."""
        self._lent.append(env := self._take())
        return env

    def node(self, env: Env[Any, Any], observation: Any, *outcome: Any) -> Node:
        node = Node(self._encode(self.spaces.flat(observation)), self._locate(env))
        if outcome:
            reward, terminated, truncated, info = outcome
            node.reward, node.ended = float(reward), bool(terminated or truncated)
            node.solved = bool(self._solved(node.reward, terminated, info))
        return node

    def step(self, actions: Actions, active: Flags) -> Outcome:
        """A node says whether it would be solved, since `timeout` may end an episode anywhere."""
        outcome = super().step(actions, active)
        return outcome._replace(solved=outcome.solved & outcome.ended)

    def position(self) -> NDArray[Any]:
        return np.array([seat.node.position for seat in self._seats])

    def last_position(self) -> NDArray[Any]:
        return np.where(self._ended[:, None], self._endings, self.position())

    def one_step(self) -> Flags:
        """None is left out, since a bandit's episodes all have one step."""
        return np.zeros(len(self._seats), bool)

    def _take(self) -> Env[Any, Any]:
        try:
            return self._spare.pop()
        except IndexError:
            return _checked(self._factory)

    def _prepare(self, levels: Integers) -> None:
        self.observation = np.zeros((len(levels), self.observation_size), np.float32)
        self._seats, self._endings = [Seat() for _ in levels], np.zeros((len(levels), 2))

    def _load(self, rows: Integers, levels: Integers) -> None:
        for row, level in zip(rows.tolist(), levels.tolist(), strict=True):
            self._seats[row].level = level
            self._seats[row].restart(self)

    def _play(self, rows: Integers, actions: Actions) -> tuple[Floats, Flags, Flags]:
        pairs = zip(rows.tolist(), self.spaces.native(actions), strict=True)
        nodes = [self._seats[row].act(self, action) for row, action in pairs]
        reward, ended, solved = np.array([(n.reward, n.ended, n.solved) for n in nodes], "f").T
        return reward, ended > 0, solved > 0

    def _restart(self, rows: Integers) -> None:
        for row in rows.tolist():
            self._endings[row] = self._seats[row].node.position
            self._seats[row].restart(self)

    def _observe(self, rows: Integers) -> None:
        if not rows.size:
            return
        seen = [self._seats[row].node.observation for row in rows.tolist()]
        self.observation[rows, : self._width] = seen
        if self.feedback:
            self.observation[rows, self._width : -2] = self._last_actions(rows)
            self.observation[rows, -2] = np.arcsinh(self._trials[rows, REWARD].view(np.float64))
            self.observation[rows, -1] = self._trials[rows, ENDED]


def id_of(env: Any) -> str:
    """For an id, a function that makes the environment, or one that can be copied."""
    if isinstance(env, Env):
        label = env.spec.id if env.spec else type(env.unwrapped).__name__
        return name_of(partial(deepcopy, env), label)
    if not (isinstance(env, str) or callable(env)):
        raise InputError(
            "env must be a Gymnasium environment, its id, or a function that makes it."
        )
    return env if isinstance(env, str) else name_of(env)


def _factory(name: str) -> Factory:
    """Gymnasium's own `module:Name-v0` has a version, which no function's name can have."""
    module, _, last = name.rpartition(":")
    return (
        imported("env.id", name) if is_given(name) or (module and "-" not in last) else _maker(name)
    )


@lru_cache
def _maker(name: str) -> Factory:
    if ":" in name:
        imported("env.id", name.partition(":")[0])
    return partial(gymnasium.make, name, disable_env_checker=True)


@lru_cache(8)
def _spare(factory: Factory) -> list[Env[Any, Any]]:
    """Making an environment costs as much as a hundred steps, so they are used again."""
    return []


def _checked(factory: Factory) -> Env[Any, Any]:
    try:
        env = factory()
    except (gymnasium.error.Error, TypeError) as error:
        raise InputError(
            f"Can't make env.id: {str(error).rstrip('.')}. Give an id such as CartPole-v1, one "
            "with its package such as minigrid:MiniGrid-Empty-5x5-v0, or module:function."
        ) from error
    if not isinstance(env, Env):
        raise InputError(f"env.id made a {type(env).__name__}, not a single Gymnasium environment.")
    return env


def _locator(name: str | None) -> Callable[[Env[Any, Any]], tuple[float, float]]:
    """A position's x and y become a row and a column."""
    if name is None:
        return lambda env: (0.0, 0.0)
    find = imported("env.position", name) if ":" in name else attrgetter(f"unwrapped.{name}")

    def locate(env: Env[Any, Any]) -> tuple[float, float]:
        try:
            x, y = np.asarray_chkfinite(find(env), float)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"env.position={name} must give two numbers: {error}.") from error
        return -y, x

    return locate
