"""Proposes a sweep's points with Optuna's tree-structured Parzen estimator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState, create_trial
from ray.tune.search.optuna import OptunaSearch

from rayexp.errors import InputError
from rayexp.tuning.sweep import Point

RANDOM_POINTS = 10  # Optuna's default: so many must end before it learns from them
_STATES = {"running": TrialState.RUNNING, "stopped": TrialState.PRUNED}


class Proposer:
    """Builds its study anew from the points, so a resumed sweep proposes the same."""

    def __init__(self, space: Mapping[str, Any], sign: int, seed: int) -> None:
        self._sign, self._seed = sign, seed
        self._space: dict[str, Any] = {}
        for key, domain in space.items():
            try:
                self._space |= OptunaSearch.convert_search_space({key: domain})
            except ValueError:
                raise InputError(
                    f"Optuna can't search {key}. Give it a range or a choice, "
                    "or use search_alg=random."
                ) from None

    def __call__(self, points: Sequence[Point]) -> dict[str, Any]:
        seed = int(np.random.SeedSequence([self._seed, len(points)]).generate_state(1)[0])
        before = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_POINTS, seed=seed)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials([self._trial(point) for point in points])
            return study.ask(self._space).params
        finally:
            optuna.logging.set_verbosity(before)

    def _trial(self, point: Point) -> optuna.trial.FrozenTrial:
        """A point with no score counts as the worst, so that its neighbours are avoided."""
        score = None if point.status == "failed" else point.mean()
        value = -np.inf if score is None else self._sign * score
        ended = point.status == "finished" and score is not None
        state = TrialState.COMPLETE if ended else _STATES.get(point.status, TrialState.PRUNED)
        return create_trial(
            state=state,
            value=value if ended else None,
            params=point.values,
            distributions=self._space,
            intermediate_values={} if score is None else {len(point.rungs): value},
        )
