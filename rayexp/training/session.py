"""Runs a trainer into a run folder, from its last checkpoint, until a limit or an interrupt."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from statistics import fmean

from torch import Tensor

from rayexp.config import StopSettings
from rayexp.policies import RunPolicy, load_policy, read_tensors, save_checkpoint
from rayexp.progress import progress
from rayexp.runs import TRAINER_FILE, Row, Run
from rayexp.studies.evaluation import validate
from rayexp.training.trainer import Trainer

CHECKPOINT_SECONDS = 60  # the longest gap between checkpoints, unless one iteration takes longer


def make_trainer(policy: RunPolicy, iteration: int, state: Mapping[str, Tensor]) -> Trainer:
    if policy.config.method == "es":
        from rayexp.training.es_actors import ESTrainer

        return ESTrainer(policy, iteration, state)
    from rayexp.training.ppo import PPOTrainer

    return PPOTrainer(policy, iteration, state)


def train_run(run: Run, after_checkpoint: Callable[[], None]) -> None:
    """On Ctrl-C or SIGTERM, finish the iteration, save it, and raise `KeyboardInterrupt`."""
    config = run.config
    if not run.checkpoints:
        untrained = RunPolicy(config)
        start: Row = {"iteration": 0, "steps": 0, "seconds": 0}
        save_checkpoint(run, [start | _validate(untrained)], untrained, {})
        after_checkpoint()
    policy, curve = load_policy(run), run.curve
    state = read_tensors(run.checkpoints[-1] / TRAINER_FILE)
    now = {key: curve[-1][key] for key in ("iteration", "steps", "seconds")}
    if _share_done(config.stop, now) >= 1:
        return

    headline = "mean_return" if config.game else "final_spl"
    began = time.monotonic() - now["seconds"]
    recent: dict[str, list[float]] = defaultdict(list)
    with (
        closing(make_trainer(policy, run.iterations, state)) as trainer,
        _interrupts() as interrupted,
        progress("Training", "steps") as show,
    ):
        while _share_done(config.stop, now) < 1:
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
            if due or early or late or stopping or share >= 1:
                means = {name: fmean(values) for name, values in recent.items()}
                curve.append(now | means | _validate(policy))
                recent.clear()
                save_checkpoint(run, curve, policy, trainer.state())
                after_checkpoint()
            show(share, steps, f"{headline} {curve[-1][f'validation.{headline}']:.2f}")
            if stopping:
                raise KeyboardInterrupt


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
