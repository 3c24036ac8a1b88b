"""`rayexp sweep`. It checks every point that it can before it writes anything or starts Ray."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from rayexp.can.commands import network_tags
from rayexp.config import TrainConfig
from rayexp.errors import ConflictError, InputError
from rayexp.loading import CAN_PRESETS, dump, presets
from rayexp.nesting import NestedMirror, Part
from rayexp.progress import progress
from rayexp.runs import Location, Run
from rayexp.starting import Command, Overrides, admitted
from rayexp.sweeps.config import POINTS_FILE, SweepConfig, flat_settings, from_layers, sweep_config
from rayexp.tracking import policy_tags
from rayexp.tuning.domains import as_tune, draw
from rayexp.tuning.sweep import ASHA_RUNGS, POINTS, Point, Sweep
from rayexp.workers import Request

if TYPE_CHECKING:
    from rayexp.sweeps.manager import Manager
    from rayexp.sweeps.results import Swept

_PRESETS = presets() | presets(CAN_PRESETS)
_SWEEP = Command("sweep", from_layers, sweep_config, _PRESETS, ("workers", "gpus_per_worker"))
_TRIED = 100  # random points that stand in for Optuna's, which aren't known in advance

log = logging.getLogger(__name__)


def sweep(
    source: Location,
    space: Overrides = None,
    *,
    overrides: Overrides = None,
    out: Location | None = None,
    resume: bool = False,
    **options: Any,
) -> "Swept":
    """Train a run for each point of `space`, on Ray Tune, and rank them by `metric`.

    `source` is a preset or a YAML file. `space` gives its keys Tune's search spaces, or single
    values, as `overrides` does. `options` are `num_samples`, `metric`, `mode`, `seeds`,
    `search_alg`, `scheduler`, `workers`, `gpus_per_worker` and `analysis`: see `docs/sweeps.md`.
    """
    given = {**(overrides or {}), **(space or {}), **options}
    config, run = _SWEEP.plan(source, given, out, resume)
    plan, runs = _plan(config, run)
    from rayexp.policies import check_machine
    from rayexp.sweeps.manager import Manager
    from rayexp.sweeps.objective import objective_of
    from rayexp.sweeps.results import conclude

    (metric, *others) = {objective_of(config, each).metric for each in runs}
    if others:
        raise InputError("These points have different scores by default. Set metric.")
    first = runs[0]
    request = Request(config.workers, first.device == "cuda", config.gpus_per_worker)
    with admitted(request) as on_cluster:
        tags = [network_tags("can train")]
        if isinstance(first, TrainConfig):
            check_machine(first, delegates=on_cluster)
            tags = [policy_tags(each) for each in runs]
        run = run or _SWEEP.create(source, _typed(config, given), out, config)
        shared = {name: tag for name, tag in tags[0].items() if all(t[name] == tag for t in tags)}
        mirror = NestedMirror(run, config, shared | {"sweep.metric": metric})
        with _SWEEP.writing(run, mirror, config):
            if run.has(POINTS_FILE):
                plan.points = _stored(run)
            with (
                progress("Sweep", "points") as show,
                closing(Manager(run, mirror, config, plan, show)) as manager,
            ):
                _work_through(manager, request, (plan.count - plan.ended) * config.seeds)
            mirror.whole.parts = [
                Part(f"{number:03d}", point.values, {"error": point.error}, failed=True)
                for number, point in enumerate(plan.points)
                if point.status == "failed" and _checked(config, point.values).error
            ]
            result = conclude(run, config, plan, metric)
            mirror.whole.values = {"best": {metric: result.best_score, "run": str(result.best)}}
    return result


def _typed(config: SweepConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, as it would be typed in a shell."""
    keys = flat_settings(given).keys()
    return {key: value for key, value in dump(config).items() if key in keys}


def _plan(config: SweepConfig, run: Run | None) -> tuple[Sweep, list[Any]]:
    """The sweep, and the configs of the valid runs that it will or may make."""
    begun = run and run.has(POINTS_FILE)
    propose, optuna = None, config.search_alg == "optuna"
    if run and begun and not optuna:
        points = tried = _stored(run)
    else:
        space = {k: config.functions.get(k) or as_tune(k, text) for k, text in config.space.items()}
        if optuna:
            from rayexp.tuning.on_optuna import Proposer

            proposer = Proposer(space, config.sign, config.seed)

            def propose(points: Sequence[Point]) -> Point:
                return _checked(config, proposer(points), strict=False)

        drawn = draw(space, config.fixed, _TRIED if optuna else config.num_samples, config.seed)
        tried = [_checked(config, values) for values in drawn]
        points = [] if optuna else tried
    conflicts = [error for point in tried if (error := _checked(config, point.values).error)]
    if len(conflicts) == len(tried):
        raise InputError(conflicts[0])
    if conflicts:
        log.warning("Some points can't be trained, and will be marked failed: %s", conflicts[0])
    valid = (point.values for point in tried if not _checked(config, point.values).error)
    rungs = len(ASHA_RUNGS) if config.scheduler else 1
    plan = Sweep(points, config.points, config.seeds, rungs, config.sign, propose)
    return plan, [config.run_config(values) for values in valid]


def _checked(config: SweepConfig, values: Mapping[str, Any], strict: bool = True) -> Point:
    """Settings that can't go together fail their point. A bad value is the user's to put right."""
    try:
        config.run_config(values)
    except InputError as error:
        if strict and not isinstance(error, ConflictError):
            raise
        return Point(dict(values), "failed", error=str(error))
    return Point(dict(values))


def _stored(run: Run) -> list[Point]:
    try:
        return POINTS.validate_python(run.read(POINTS_FILE))
    except ValidationError:
        raise InputError(f"{run.locate(POINTS_FILE)} is damaged. Restore it.") from None


def _work_through(manager: "Manager", request: Request, runs: int) -> None:
    if request.count == 0:
        from rayexp.sweeps.turn import perform

        while taken := manager.take():
            manager.give(taken[0], perform(taken[1]))
    elif not manager.finished:
        from rayexp.cluster import placed
        from rayexp.sweeps.on_ray import sweep_on_tune

        with placed(request) as granted:
            sweep_on_tune(manager, replace(granted, count=min(granted.count, runs)))
