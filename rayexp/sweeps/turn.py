"""One turn of one run, on a worker. Files come and go as bytes, so no disk need be shared."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from rayexp.can.config import CanConfig
from rayexp.can.training import train_into
from rayexp.checkpoints import load_policy
from rayexp.config import TrainConfig
from rayexp.custom_models.attractor.network import Network
from rayexp.laboratory import check_sizes, run_analyses
from rayexp.nesting import Part
from rayexp.runs import POLICY_FILE, STATE_FILE, TRAINER_FILE, Run
from rayexp.studies.results import summary
from rayexp.studies.subject import Subject
from rayexp.sweeps.objective import Objective
from rayexp.tracking import leaves, outputs
from rayexp.training.session import finish_run, train_run

TURN_SECONDS = 60  # then its checkpoints go home, so that a lost worker costs little

Files = Mapping[str, bytes]


@dataclass(frozen=True)
class Job:
    """Train `until` that share of the run is done, and measure the objective."""

    config: TrainConfig | CanConfig
    objective: Objective
    until: float
    files: Files
    snapshot: Network | None = None


@dataclass(frozen=True)
class Outcome:
    """`files` are those that it wrote. Unless it `arrived`, it has further to go."""

    files: Files = field(default_factory=dict)
    arrived: bool = False
    score: float | None = None
    error: str | None = None


def files_to_send(run: Run, objective: Objective) -> Files:
    names = ["run.json", "config.yaml", *run.glob("curve.json")]
    checkpoints = [f"checkpoints/{path.name}" for path in run.checkpoints]
    names += [f"{name}/{TRAINER_FILE}" for name in checkpoints[-1:]]
    for name in checkpoints[0 if objective.metric.startswith("emergence.") else -1 :]:
        names += f"{name}/{POLICY_FILE}", f"{name}/{STATE_FILE}"
    return {name: run.file(name).read_bytes() for name in names}


def store_files(run: Run, files: Files) -> None:
    """In the order of a run's own writes: the curve, whole checkpoints, and summaries last."""
    folders = {name.rpartition("/")[0] for name in files if name.startswith("checkpoints/")}
    others = {name for name in files if not name.startswith("checkpoints/")}
    for name in sorted(folders | others, key=lambda n: (n != "curve.json", n.endswith("json"), n)):
        with run.writing(name) as path:
            if name in others:
                path.write_bytes(files[name])
                continue
            path.mkdir()
            for file in POLICY_FILE, TRAINER_FILE, STATE_FILE:
                (path / file).write_bytes(files[f"{name}/{file}"])


def perform(job: Job) -> Outcome:
    """One run's error costs no other its result."""
    with TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        run = Run(Path(folder))
        for name, content in job.files.items():
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            (run.path / name).write_bytes(content)
        values, error = None, None
        try:
            values = _advance(run, job)
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        names = *outputs(run), *run.glob("checkpoints/*/*")
        contents = ((name, run.file(name).read_bytes()) for name in names)
        files = {name: content for name, content in contents if content != job.files.get(name)}
    score = dict(leaves(values or {})).get(job.objective.metric)
    return Outcome(
        files, values is not None, score if isinstance(score, int | float) else None, error
    )


def _advance(run: Run, job: Job) -> Mapping[str, object] | None:
    if isinstance(job.config, CanConfig):
        return vars(train_into(run, Part(""), job.config.plain, job.snapshot))
    if not train_run(run, lambda: None, job.until, TURN_SECONDS):
        return None
    values: dict[str, object] = dict(run.curve[-1])
    if job.objective.analysis:
        name = job.objective.metric.partition(".")[0]
        check_sizes(subject := Subject(load_policy(run), job.objective.analysis), [name])
        values[name] = summary(run_analyses(subject, [name], run, False)[name])
    if job.until == 1:
        finish_run(run)
    return values
