"""Runs a trainer into a run folder, from its last checkpoint, until a limit or an interrupt."""

import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from statistics import fmean

from torch import Tensor

from rayexp.checkpoints import load_policy, read_tensors, save_checkpoint
from rayexp.config import StopSettings
from rayexp.policies import RunPolicy
from rayexp.progress import progress
from rayexp.report import write_report
from rayexp.runs import TRAINER_FILE, Row, Run
from rayexp.studies.evaluation import evaluate_policy, final_test, validate
from rayexp.studies.results import save_evaluation
from rayexp.training.trainer import Trainer
from rayexp.workers import learner_request

CHECKPOINT_SECONDS = 60  # the longest gap between checkpoints, unless one iteration takes longer


def make_trainer(policy: RunPolicy, iteration: int, state: Mapping[str, Tensor]) -> Trainer:
    if policy.config.method == "es":
        from rayexp.training.es_actors import ESTrainer

        return ESTrainer(policy, iteration, state)
    if learner_request(policy.config).count:
        from rayexp.training.learners import RemotePPO

        return RemotePPO(policy, iteration, state)
    from rayexp.training.ppo import PPOTrainer

    return PPOTrainer(policy, iteration, state)


def train_run(
    run: Run, after_checkpoint: Callable[[], None], until: float = 1, pause_after: float = math.inf
) -> bool:
    """Train `until` that share of the run is done, and say whether it is.

    It pauses at the first checkpoint after `pause_after` seconds. On Ctrl-C or SIGTERM, it
    finishes the iteration, saves it, and raises `KeyboardInterrupt`.
    """
    config = run.config
    if not run.checkpoints:
        untrained = RunPolicy(config)
        if config.gym:
            untrained.calibrate()
        start: Row = {"iteration": 0, "steps": 0, "seconds": 0}
        save_checkpoint(run, [start | _validate(untrained)], untrained, {})
        after_checkpoint()
    policy, curve = load_policy(run), run.curve
    state = read_tensors(run, run.checkpoints[-1] / TRAINER_FILE)
    now = {key: curve[-1][key] for key in ("iteration", "steps", "seconds")}
    if _share_done(config.stop, now) >= until:
        return True

    headline = "final_spl" if config.maze else "mean_return"
    began, pause = time.monotonic() - now["seconds"], now["seconds"] + pause_after
    recent: dict[str, list[float]] = defaultdict(list)
    with (
        closing(make_trainer(policy, run.iterations, state)) as trainer,
        _interrupts() as interrupted,
        progress("Training", "steps") as show,
    ):
        while _share_done(config.stop, now) < until:
            metrics = trainer.iterate()
            iteration = int(now["iteration"]) + 1
            steps, seconds = now["steps"] + metrics.pop("steps"), time.monotonic() - began
            now = {"iteration": iteration, "steps": steps, "seconds": round(seconds, 3)}
            for name, value in metrics.items():
                recent[f"train.{name}"].append(value)
            share, stopping = _share_done(config.stop, now), interrupted.is_set()
            due = iteration % config.checkpoint_every == 0
            early = iteration < config.checkpoint_every and iteration.bit_count() == 1
            late = seconds - curve[-1]["seconds"] >= CHECKPOINT_SECONDS
            if due or early or late or stopping or share >= until:
                means = {name: fmean(values) for name, values in recent.items()}
                curve.append(now | means | _validate(policy))
                recent.clear()
                save_checkpoint(run, curve, policy, trainer.state())
                after_checkpoint()
            show(share, steps, f"{headline} {curve[-1][f'validation.{headline}']:.2f}")
            if stopping:
                raise KeyboardInterrupt
            if share < until and curve[-1]["seconds"] >= pause:
                return False
    return True


def finish_run(run: Run) -> None:
    """Score the last checkpoint on test levels, and write the report."""
    test = final_test(run.config)
    save_evaluation(run, test, evaluate_policy(load_policy(run), test))
    write_report(run)


def _share_done(stop: StopSettings, now: Row) -> float:
    limits = (now["iteration"], stop.iterations), (now["seconds"] / 60, stop.minutes)
    return max(done / limit for done, limit in limits if limit)


def _validate(policy: RunPolicy) -> Row:
    return {f"validation.{name}": score for name, score in validate(policy).items()}


@contextmanager
def _interrupts() -> Iterator[threading.Event]:
    """Note the first signal in an event. A second one interrupts at once."""
    interrupted = threading.Event()

    def note(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
