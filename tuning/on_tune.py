"""Runs a staged search on Ray Tune. Each tune trial scores one batch of candidates.

All stages share one experiment and its actors, since starting either takes seconds.
"""

import logging
import os
import pickle
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from rayexp.errors import InputError, SearchError
from rayexp.tuning.staged import Objective, Ranking, Search, score

_RETRIES = 3  # of a batch whose worker died
_ENVIRONMENT = {
    # The search's journal is the record, so Tune need write neither logs nor its own state.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def run_on_tune(search: Search, workers: int) -> dict[str, Ranking]:
    """Finish `search` on `workers` CPUs of the Ray cluster that this process is connected to."""
    if not ray.is_initialized():  # Tune would start one, which contacts outside addresses
        raise InputError("Connect to Ray first, as with rayexp.cluster.connected(workers).")
    if search.finished:
        return search.rankings
    searcher, resources = _Batches(search, workers), tune.PlacementGroupFactory([{"CPU": 1}])
    objectives = {stage.name: stage.objective for stage in search.stages}

    class Controller(TuneController):
        """Keeps its actors. Tune's own runs short trials on one, for the two reasons below."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            # It ends all idle actors but one whenever a stage waits for its last batch.
            self._actor_cache.increase_max(resources, workers)

        def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
            # It ends an actor that is still starting as soon as another is free to stand in.
            starting = trial.config["stage"] is None and not searcher.over
            return not starting and super()._maybe_reuse_cached_actor(trial)

    log = logging.getLogger("ray.tune")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with (
            TemporaryDirectory() as folder,
            patch.dict(os.environ, _ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(2 * workers)}),
            patch("ray.tune.tune.TuneController", Controller),
        ):
            tune.run(
                tune.with_parameters(_Scorer, objectives=objectives),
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
    finally:
        log.setLevel(level)
    if searcher.failure:
        raise searcher.failure
    return search.rankings


class _Scorer(tune.Trainable):
    def setup(self, config: dict[str, Any], objectives: dict[str, Objective]) -> None:
        self._objectives = objectives

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        if self.config["stage"] is None:
            return {"done": True}
        # As bytes, since Tune flattens, copies and searches whatever else it is given.
        results = score(self._objectives[self.config["stage"]], pickle.loads(self.config["batch"]))
        return {"results": pickle.dumps(results), "done": True}


class _Batches(Searcher):
    """First an empty tune trial to start each actor, and then a batch for each that is idle."""

    def __init__(self, search: Search, workers: int) -> None:
        super().__init__()
        self._search, self._workers, self._started, self._idle = search, workers, 0, 0
        self.failure: Exception | None = None  # kept, since Tune would wrap it in its own

    @property
    def over(self) -> bool:
        return bool(self.failure) or self._search.finished

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self.over:
            return Searcher.FINISHED
        if self._started < self._workers:
            self._started += 1
            return {"stage": None}
        if not self._idle or not (batch := self._search.take(self._workers)):
            return None
        self._idle -= 1
        return {"stage": self._search.stage.name, "batch": pickle.dumps(batch)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._idle += 1
        try:
            if error:
                raise SearchError(
                    f"A worker died {_RETRIES + 1} times on the same work. Check its memory, and "
                    "that it can import rayexp. Then add --resume."
                )
            if "results" in result:
                self._search.give(pickle.loads(result["results"]))
        except Exception as failure:
            self.failure = self.failure or failure

    def save(self, checkpoint_path: str) -> None:
        """The journal does this."""
