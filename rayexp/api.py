"""The commands, as Python functions. Each checks its input before it imports torch or Ray."""

import logging
import os
import subprocess
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rayexp.config import (
    ANALYSES,
    GAME_SIZES,
    GAME_TIMEOUT,
    AnalyzeConfig,
    EvaluateConfig,
    StudyConfig,
    TrainConfig,
)
from rayexp.errors import InputError, suggest
from rayexp.loading import flatten, presets, resolve, train_config
from rayexp.runs import TRAIN, Location, Run, check_free, newest_run
from rayexp.starting import STARTED, Command, Overrides, admitted, check_lasting
from rayexp.tracking import Mirror, ui_command
from rayexp.workers import Request, training_requests

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rayexp.policies import RunPolicy
    from rayexp.studies.evaluation import Evaluation, Returns


GALLERY_LEVELS, MAX_GALLERY_ROWS = 16, 64
_MAY_CHANGE = (
    *("stop.iterations", "stop.minutes", "checkpoint_every"),
    *("workers", "device", "gpus_per_worker"),
)
_TRAIN = Command(TRAIN, partial(resolve, TrainConfig), train_config, presets(), _MAY_CHANGE)
_DEMO_SIZES = {
    "stability.levels": 64,
    "perturbation.levels": 32,
    "probe.states": 10_000,
    "alignment.cycles": 4000,
    "injection.levels": 256,
}

log = logging.getLogger(__name__)


def train(
    source: Location,
    overrides: Overrides = None,
    *,
    out: Location | None = None,
    resume: bool = False,
) -> Run:
    """Train a preset or a YAML file, test the result, and return its run folder.

    With `resume`, go on with `out`, with the run folder `source`, or else with the newest run of
    `source` under `./runs`.
    """
    config, run = _TRAIN.plan(source, overrides, out, resume)
    with admitted(*training_requests(config)) as on_cluster:
        from rayexp.policies import check_machine
        from rayexp.training.session import finish_run, train_run

        check_machine(config, delegates=on_cluster)
        run = run or _TRAIN.create(source, overrides, out, config)
        mirror = Mirror(run)
        with _TRAIN.writing(run, mirror, config):
            train_run(run, partial(mirror.sync, wait=False))
            finish_run(run)
    return run


def evaluate(
    policy: "RunPolicy | Location", env: Any = None, overrides: Overrides = None
) -> "Evaluation | Returns":
    """Score a policy, a run or a bundled checkpoint on test levels. Nothing is written.

    `env` is a `rayexp.Maze`, its Gymnasium form or a `rayexp.Procgen`. The default is the one
    that it trained on.
    """
    loaded, config = _prepare(EvaluateConfig, policy, env, overrides)
    from rayexp.studies.evaluation import evaluate_policy

    return evaluate_policy(loaded, config)


def analyze(
    policy: "RunPolicy | Location",
    env: Any = None,
    overrides: Overrides = None,
    *,
    only: Iterable[str] | None = None,
    out: Location | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Analyse a policy's dynamics, and return each analysis's result by name.

    Results and `report.html` go into `out` if it is given. Otherwise a run gets them in its own
    folder, a bundled checkpoint in a new one under `./runs`, and a policy in memory writes nothing.
    With `resume`, results and shards that the folder already has for the same settings are kept.
    """
    names = _analyses(ANALYSES if only is None else only)
    again = resume and out is not None and Run.at(out).exists
    if out is not None and not again:
        check_free(out)
    config = study_config(AnalyzeConfig, _trained(policy), env, overrides)
    sharded = {"probe", "alignment", "injection"}.intersection(names)
    with admitted(Request.of(config) if sharded else Request(0)) as on_cluster:
        from rayexp.laboratory import check_sizes, run_analyses
        from rayexp.policies import check_holds, copy_run
        from rayexp.report import write_report
        from rayexp.studies.subject import Subject

        subject = Subject(loaded := _load(policy, config, on_cluster), config)
        check_sizes(subject, names)
        if out is None and loaded is policy:
            return run_analyses(subject, names, None, False)
        check_lasting(loaded.run if out is None and not loaded.run.bundled else out)
        if out is not None:
            run = Run.open(out) if again else copy_run(loaded, out)
        elif (run := loaded.run).bundled:
            about = run.read("run.json")
            run = (resume and newest_run(about["name"], about["id"])) or copy_run(loaded, None)
        with run.locked():
            check_holds(run, loaded)
            log.info("%s%s", STARTED, run)
            try:
                results = run_analyses(subject, names, run, resume)
            except KeyboardInterrupt:
                log.warning("Stopped. To go on, repeat the command with --resume.")
                raise
            write_report(run)
            Mirror(run).finish(None)
            log.info("Report: %s", run.locate("report.html"))
    return results


def demo(overrides: Overrides = None, *, out: Location | None = None) -> Run:
    """Train a small agent from scratch, run every analysis at a reduced size, and report."""
    run = train("demo", overrides, out=out)
    analyze(run, overrides=_DEMO_SIZES)
    return run


def gallery(
    policies: "Sequence[RunPolicy | Location]", overrides: Overrides = None, *, kicked: bool = False
) -> "Figure":
    """A figure with a row for each policy: three levels, each beside its loop.

    With `kicked`, each loop also has the paths that follow kicks to its hidden state.
    """
    if isinstance(policies, str | os.PathLike) or not 1 <= len(policies) <= MAX_GALLERY_ROWS:
        raise InputError(f"A gallery takes a list of 1 to {MAX_GALLERY_ROWS} runs.")
    settings = {"levels": GALLERY_LEVELS} | flatten(overrides or {})
    prepared = [_prepare(AnalyzeConfig, policy, None, settings) for policy in policies]
    from rayexp.analysis.figures.games import gallery
    from rayexp.studies.gallery import gallery_rows
    from rayexp.studies.subject import Subject

    rows = gallery_rows([Subject(*pair) for pair in prepared], kicked)
    return gallery([policy.run.path.name for policy, _ in prepared], rows)


def ui(port: int = 5000) -> None:
    """Serve the MLflow UI for the runs under `./runs`, until it is interrupted."""
    subprocess.run(ui_command(port), check=True)


def _prepare[Study: StudyConfig](
    kind: type[Study], policy: "RunPolicy | Location", env: Any, overrides: Overrides
) -> tuple["RunPolicy", Study]:
    config = study_config(kind, _trained(policy), env, overrides)
    return _load(policy, config), config


def _trained(policy: "RunPolicy | Location") -> TrainConfig:
    if isinstance(policy, str | os.PathLike):
        return Run.open(policy).config
    if not hasattr(policy, "run"):
        raise InputError("policy must be a run folder, a bundled name, or from load_policy.")
    return policy.config


def _load(
    policy: "RunPolicy | Location", config: StudyConfig, on_cluster: bool = False
) -> "RunPolicy":
    from rayexp.policies import RunPolicy, check_machine, load_policy

    check_machine(config, delegates=on_cluster)
    return policy if isinstance(policy, RunPolicy) else load_policy(policy)


def study_config[Study: StudyConfig](
    kind: type[Study], trained: TrainConfig, env: Any, overrides: Overrides
) -> Study:
    """The settings with which to score or analyse a policy that was `trained` so."""
    task = trained.env.model_dump()
    if env is not None:
        given = getattr(getattr(env, "unwrapped", env), "maze", env)
        if not all(hasattr(given, key) for key in task):
            wanted = "Procgen" if trained.game else "Maze, or Gymnasium's rayexp/Maze-v0"
            raise InputError(f"env must be a rayexp.{wanted}.")
        task = {key: getattr(given, key) for key in task}
    # A cycle is sought over many episodes, so an agent that is stuck is soon cut off.
    if kind is AnalyzeConfig and task["timeout"] is None:
        task["timeout"] = GAME_TIMEOUT
    sizes = (GAME_SIZES if kind is AnalyzeConfig else {"levels": 500}) if trained.game else {}
    if not trained.game and "env.game" in flatten(overrides or {}):
        raise InputError("This policy was trained on the grid maze, so it can't play env.game.")
    config = resolve(kind, {"env": task}, sizes, overrides or {})
    if isinstance(config, AnalyzeConfig) and config.orbits.unsolved and trained.method == "es":
        raise InputError("orbits.unsolved needs a PPO agent: under ES a failure clears memory.")
    if config.env.feedback != trained.env.feedback:
        raise InputError(f"This policy's observations need env.feedback={trained.env.feedback}.")
    return config


def _analyses(only: Iterable[str]) -> list[str]:
    given = only.split(",") if isinstance(only, str) else only
    names = {name.strip().lower() for name in given} - {""}
    for name in sorted(names.difference(ANALYSES)):
        raise InputError(f"Unknown analysis {name!r}. {suggest(name, ANALYSES)}")
    if not names:
        raise InputError(f"--only names no analysis. Choose from: {', '.join(ANALYSES)}.")
    return [name for name in ANALYSES if name in names]
