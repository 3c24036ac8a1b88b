"""Runs a sweep's turns as tune trials."""

import pickle
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayexp.capacity import Grant
from rayexp.errors import InputError
from rayexp.pool import check_gpu, use_one_core
from rayexp.sweeps.turn import Outcome, perform
from rayexp.tuning.on_tune import drain

if TYPE_CHECKING:
    from rayexp.sweeps.manager import Manager
    from rayexp.tuning.sweep import Turn


class Mailbox:
    """Tune keeps every config and result until it ends, so checkpoints go around it."""

    def __init__(self) -> None:
        self._letters: dict[str, bytes] = {}

    def put(self, name: str, letter: bytes) -> None:
        self._letters[name] = letter

    def read(self, name: str) -> bytes:
        return self._letters[name]

    def discard(self, *names: str) -> None:
        for name in names:
            self._letters.pop(name, None)


class _Turns:
    def __init__(self, manager: "Manager", mailbox: Any) -> None:
        self._manager, self._mailbox, self._numbers = manager, mailbox, count()
        self._out: dict[int, Turn] = {}

    @property
    def finished(self) -> bool:
        return self._manager.finished

    def take(self, workers: int) -> int | None:
        if not (taken := self._manager.take()):
            return None
        self._out[number := next(self._numbers)] = taken[0]
        ray.get(self._mailbox.put.remote(f"job {number}", pickle.dumps(taken[1])))
        return number

    def give(self, number: int, refusal: str | None) -> None:
        if refusal:
            raise InputError(refusal)
        self._end(number, pickle.loads(ray.get(self._mailbox.read.remote(f"outcome {number}"))))

    def lose(self, number: int, reason: str) -> None:
        self._end(number, Outcome(error=reason))

    def _end(self, number: int, outcome: Outcome) -> None:
        self._mailbox.discard.remote(f"job {number}", f"outcome {number}")
        self._manager.give(self._out.pop(number), outcome)


def sweep_on_tune(manager: "Manager", granted: Grant) -> None:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
    try:
        drain(_Turns(manager, mailbox), partial(_work, mailbox), granted.count, granted.gpus)
    finally:
        ray.kill(mailbox)


def _work(mailbox: Any, number: int) -> str | None:
    use_one_core()
    try:
        check_gpu()
    except InputError as error:
        return str(error)
    outcome = perform(pickle.loads(ray.get(mailbox.read.remote(f"job {number}"))))
    ray.get(mailbox.put.remote(f"outcome {number}", pickle.dumps(outcome)))
    return None
