"""Runs a queue of jobs, such as a staged search's batches, as one tune trial each.

All share one experiment and its actors, since starting either takes seconds.
"""

import logging
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, Protocol
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from rayexp.errors import InputError, SearchError
from rayexp.quiet import quiet
from rayexp.tuning.staged import Batch, Objective, Ranking, Scored, Search, score

_RETRIES = 3  # of a job whose worker died
_ENVIRONMENT = {
    # The queue keeps the record, so Tune need write neither logs nor its own state.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class Queue(Protocol):
    @property
    def finished(self) -> bool: ...

    def take(self, workers: int) -> Any:
        """The next job, or None while it waits for results."""

    def give(self, job: Any, result: Any, /) -> None: ...

    def lose(self, job: Any, reason: str, /) -> None:
        """Its workers kept dying."""


def run_on_tune(search: Search, workers: int) -> dict[str, Ranking]:
    """Finish `search` on `workers` CPUs of the Ray cluster that this process is connected to."""
    if not ray.is_initialized():  # Tune would start one, which contacts outside addresses
        raise InputError("Connect to Ray first, as with rayexp.cluster.connected(workers).")
    objectives = {stage.name: stage.objective for stage in search.stages}
    if not search.finished:
        drain(_Stages(search), partial(_score_batch, objectives), workers)
    return search.rankings


def drain(queue: Queue, work: Callable[[Any], Any], workers: int, gpus: float = 0) -> None:
    """Give the queue `work(job)` for each job, from `workers` actors with `gpus` of a GPU each."""
    searcher = _Jobs(queue, workers)
    resources = tune.PlacementGroupFactory([{"CPU": 1, "GPU": gpus}])

    class Controller(TuneController):
        """Keeps its actors. Tune's own runs short trials on one, for the two reasons below."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            # It ends all idle actors but one whenever a stage waits for its last batch.
            self._actor_cache.increase_max(resources, workers)

        def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
            # It ends an actor that is still starting as soon as another is free to stand in.
            starting = trial.config["job"] is None and not searcher.over
            return not starting and super()._maybe_reuse_cached_actor(trial)

    with (
        quiet(logging.getLogger("ray.tune"), logging.CRITICAL),
        TemporaryDirectory() as folder,
        patch.dict(os.environ, _ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(2 * workers)}),
        patch("ray.tune.tune.TuneController", Controller),
    ):
        tune.run(
            tune.with_parameters(_Worker, work=work),
            search_alg=searcher,
            num_samples=-1,
            resources_per_trial=resources,
            reuse_actors=True,
            max_failures=_RETRIES,
            raise_on_failed_trial=False,
            storage_path=folder,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
    if searcher.failure:
        raise searcher.failure


class _Stages:
    def __init__(self, search: Search) -> None:
        self._search = search

    @property
    def finished(self) -> bool:
        return self._search.finished

    def take(self, workers: int) -> tuple[str, Batch] | None:
        batch = self._search.take(workers)
        return (self._search.stage.name, batch) if batch else None

    def give(self, job: Any, results: list[Scored]) -> None:
        self._search.give(results)

    def lose(self, job: Any, reason: str) -> None:
        raise SearchError(f"{reason} Then add --resume.")


def _score_batch(objectives: dict[str, Objective], job: tuple[str, Batch]) -> list[Scored]:
    return score(objectives[job[0]], job[1])


class _Worker(tune.Trainable):
    def setup(self, config: dict[str, Any], work: Callable[[Any], Any]) -> None:
        self._work = work

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        if self.config["job"] is None:
            return {"done": True}
        # As bytes, since Tune flattens, copies and searches whatever else it is given.
        return {"result": pickle.dumps(self._work(pickle.loads(self.config["job"]))), "done": True}


class _Jobs(Searcher):
    """First an empty tune trial to start each actor, and then a job for each that is idle."""

    def __init__(self, queue: Queue, workers: int) -> None:
        super().__init__()
        self._queue, self._workers, self._started, self._idle = queue, workers, 0, 0
        self._out: dict[str, Any] = {}
        self.failure: Exception | None = None  # kept, since Tune would wrap it in its own

    @property
    def over(self) -> bool:
        return bool(self.failure) or self._queue.finished

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._started < self._workers:
            self._started += 1
            return {"job": None}
        with self._keeping_failure():
            if (
                self._idle
                and not self.over
                and (job := self._queue.take(self._workers)) is not None
            ):
                self._idle -= 1
                self._out[trial_id] = job
                return {"job": pickle.dumps(job)}
        return Searcher.FINISHED if self.over else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._idle += 1
        job = self._out.pop(trial_id, None)
        reason = (
            f"A worker died {_RETRIES + 1} times on the same work. Check its memory, and that it "
            "can import rayexp."
        )
        with self._keeping_failure():
            if error and job is None:
                raise SearchError(reason)
            if error:
                self._queue.lose(job, reason)
            elif job is not None:
                self._queue.give(job, pickle.loads(result["result"]))

    def save(self, checkpoint_path: str) -> None:
        """The queue's owner does this."""

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self.failure = self.failure or failure
