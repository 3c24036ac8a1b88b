"""The commands, as Python functions. Each checks its input before it imports torch or Ray."""

import os
import subprocess
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rayexp.config import TrainConfig
from rayexp.errors import InputError, suggest
from rayexp.formats import is_recording
from rayexp.loading import flatten, presets, resolve, train_config
from rayexp.recordings.command import analyze_recording
from rayexp.runs import TRAIN, Location, Run, check_free
from rayexp.starting import Command, Overrides, admitted
from rayexp.study_config import ACYCLIC, ANALYSES, AnalyzeConfig, EvaluateConfig, StudyConfig
from rayexp.subjects import load, study_config, trained_config
from rayexp.tracking import Mirror, ui_command
from rayexp.workers import Request, training_requests

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rayexp.policies import RunPolicy, TaskPolicy
    from rayexp.studies.evaluation import Evaluation, Returns


GALLERY_LEVELS, MAX_GALLERY_LEVELS, MAX_GALLERY_ROWS = 16, 256, 64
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


def evaluate(policy: Any, env: Any = None, overrides: Overrides = None) -> "Evaluation | Returns":
    """Score a policy, a run or a bundled checkpoint on test levels. Nothing is written.

    `env` is by default the one that it trained on. It is a `rayexp.Maze` or its Gymnasium form, a
    `rayexp.Procgen`, or any Gymnasium environment: its id, a function that makes it, or itself.
    """
    loaded, config = _prepare(EvaluateConfig, policy, env, overrides)
    from rayexp.studies.evaluation import evaluate_policy

    return evaluate_policy(loaded, config)


def analyze(
    policy: Any,
    env: Any = None,
    overrides: Overrides = None,
    *,
    only: Iterable[str] | None = None,
    out: Location | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Analyse a policy's dynamics, or a recording's, and return each analysis's result by name.

    Results and `report.html` go into `out` if it is given. Otherwise a run gets them in its own
    folder, a run's policy in memory writes nothing, and all else gets a new folder under `./runs`.
    With `resume`, results and shards that the folder already has for the same settings are kept.
    """
    if is_recording(policy):
        if env is not None or only is not None or resume:
            raise InputError("--env, --only and --resume have no effect on a recording.")
        return analyze_recording(policy, overrides, out)
    chosen = None if only is None else _analyses(only)
    again = resume and out is not None and Run.at(out).exists
    if out is not None and not again:
        check_free(out)
    config = study_config(AnalyzeConfig, trained_config(policy), env, overrides)
    names = chosen or [*ANALYSES, *ACYCLIC * bool(config.gym)]
    sharded = {"probe", "alignment", "injection"}.intersection(names)
    with admitted(Request.of(config) if sharded else Request(0)) as on_cluster:
        from rayexp.laboratory import check_sizes, run_analyses
        from rayexp.policies import RunPolicy
        from rayexp.studies.subject import Subject

        subject = Subject(loaded := load(policy, config, on_cluster), config)
        check_sizes(subject, names)
        if out is None and loaded is policy:
            return run_analyses(subject, names, None, False)
        from rayexp.analysing import into_new_folder, into_run

        write = into_run if isinstance(loaded, RunPolicy) else into_new_folder
        return write(subject, names, out, resume)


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
    if (levels := prepared[0][1].levels) > MAX_GALLERY_LEVELS:
        raise InputError(f"levels={levels} is over a gallery's limit of {MAX_GALLERY_LEVELS}.")
    from rayexp.analysis.figures.games import gallery
    from rayexp.studies.gallery import gallery_rows
    from rayexp.studies.subject import Subject

    rows = gallery_rows([Subject(*pair) for pair in prepared], kicked)
    return gallery([policy.name for policy, _ in prepared], rows)


def ui(port: int = 5000) -> None:
    """Serve the MLflow UI for the runs under `./runs`, until it is interrupted."""
    subprocess.run(ui_command(port), check=True)


def _prepare[Study: StudyConfig](
    kind: type[Study], policy: Any, env: Any, overrides: Overrides
) -> tuple["TaskPolicy", Study]:
    config = study_config(kind, trained_config(policy), env, overrides)
    return load(policy, config), config


def _analyses(only: Iterable[str]) -> list[str]:
    given = only.split(",") if isinstance(only, str) else only
    names = {name.strip().lower() for name in given} - {""}
    known = *ANALYSES, *ACYCLIC
    for name in sorted(names.difference(known)):
        raise InputError(f"Unknown analysis {name!r}. {suggest(name, known)}")
    if not names:
        raise InputError(f"--only names no analysis. Choose from: {', '.join(known)}.")
    return [name for name in known if name in names]
