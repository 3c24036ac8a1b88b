"""One trial of a Gymnasium environment, played from memory where its actions have been tried."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from rayexp.custom_models.loop import Floats

if TYPE_CHECKING:
    from gymnasium import Env

MAX_MEMO_VALUES = 2**25  # past this, a memo starts again
_NODE_VALUES = 150  # what Python spends on a node, in floats


@dataclass(slots=True)
class Node:
    """Where a level's actions so far have led."""

    observation: Floats
    position: Any
    reward: float = 0.0
    ended: bool = False
    solved: bool = False
    children: dict[Any, "Node"] = field(default_factory=dict)


class Memo:
    """Each level's tree of nodes. It is right only for an environment that replays exactly."""

    def __init__(self) -> None:
        self.roots: dict[int, Node] = {}
        self._values = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def keep(self, among: dict[Any, Node], key: Any, node: Node) -> None:
        among[key] = node
        self._values += node.observation.size + _NODE_VALUES
        if self._values > MAX_MEMO_VALUES:
            self.roots, self._values = {}, 0


class Host(Protocol):
    memo: Memo | None

    def borrow(self) -> "Env[Any, Any]": ...

    def node(self, env: "Env[Any, Any]", observation: Any, *outcome: Any) -> Node: ...


class Seat:
    """The real environment is made, reset and stepped only when something new is needed of it."""

    def __init__(self) -> None:
        self.level = 0
        self._env: Env[Any, Any] | None = None

    def restart(self, host: Host) -> None:
        self._missed: list[Any] = []  # the actions that the real one has yet to take
        self._reset = False
        if not (node := host.memo and host.memo.roots.get(self.level)):
            env, observation = self._at_start(host)
            node = host.node(env, observation)
            if host.memo:
                host.memo.keep(host.memo.roots, self.level, node)
        self.node = node

    def act(self, host: Host, action: Any) -> Node:
        key = action if isinstance(action, int) else action.tobytes()
        if node := self.node.children.get(key):
            self._missed.append(action)
        else:
            env = self._env if self._reset and self._env else self._at_start(host)[0]
            for missed in self._missed:
                env.step(missed)
            self._missed.clear()
            node = host.node(env, *env.step(action))
            if host.memo:
                host.memo.keep(self.node.children, key, node)
        self.node = node
        return node

    def _at_start(self, host: Host) -> tuple["Env[Any, Any]", Any]:
        self._env, self._reset = self._env or host.borrow(), True
        return self._env, self._env.reset(seed=self.level)[0]
