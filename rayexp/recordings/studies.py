"""A recording's loops, in the second half of each trial, and their alignment with its paths."""

from dataclasses import dataclass, field

import numpy as np

from rayexp.analysis.projection import projection
from rayexp.analysis.recurrence import Recurrence, mean_loop, recurrence, surrogate
from rayexp.analysis.settling import settle
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.drives import Drive, Driver
from rayexp.custom_models.policy import Policy
from rayexp.recordings.files import Trial
from rayexp.studies.alignment import align_cycles
from rayexp.studies.examples import EXAMPLES
from rayexp.studies.harvest import Harvest
from rayexp.studies.needs import Unavailable
from rayexp.studies.subject import Arrays, Study, summarized
from rayexp.study_config import RecordingConfig

_STILL = 1e-6  # a share of the trial's variance, below which its second half is at rest
_MOVES, _CONTROL_SIZE = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]]), 128
_LOOPS = Claim("Most trials end on a loop", "Share of trials that do", unit="trials")


@dataclass(frozen=True)
class LoopStudy(Study):
    """Shares are of all `trials`. `periods` has each trial's: 1 at rest, and None with no loop."""

    trials: int
    loop: float
    at_rest: float
    surrogate_loop: float
    median_period: float | None
    median_mismatch: float | None
    periods: dict[str, int | None] = field(repr=False)


def study_loops(
    trials: list[Trial], config: RecordingConfig
) -> tuple[LoopStudy, list[Recurrence | None]]:
    random, tolerance = np.random.default_rng(config.seed), config.loops.tolerance
    tails = [trial.states[len(trial.states) // 2 :] for trial in trials]
    rests = [
        bool(tail.var(0).sum() <= _STILL * t.states.var(0).sum())
        for tail, t in zip(tails, trials, strict=True)
    ]
    moving = [None if rest else tail for tail, rest in zip(tails, rests, strict=True)]
    found = [None if tail is None else recurrence(tail, tolerance) for tail in moving]
    noise = np.array(
        [
            tail is not None and bool(recurrence(surrogate(tail, random), tolerance))
            for tail in moving
        ]
    )
    loops, arrays = np.array([bool(each) for each in found]), Arrays()
    closed = [(trial, each) for trial, each in zip(trials, found, strict=True) if each]
    for k, (trial, each) in enumerate(closed[:EXAMPLES]):
        arrays |= {f"{k}/{name}": values for name, values in _example(trial, each.period).items()}
    periods = [1 if rest else each and each.period for rest, each in zip(rests, found, strict=True)]
    return LoopStudy(
        trials=len(trials),
        loop=float(loops.mean()),
        at_rest=float(np.mean(rests)),
        surrogate_loop=float(noise.mean()),
        median_period=summarized(np.median, np.array([each.period for _, each in closed])),
        median_mismatch=summarized(np.median, np.array([each.mismatch for _, each in closed])),
        periods={trial.name: period for trial, period in zip(trials, periods, strict=True)},
        verdicts=[_LOOPS.judge_means(loops, {"half": 0.5, "matched noise": noise})],
        arrays=arrays,
    ), found


def study_paths(
    trials: list[Trial], found: list[Recurrence | None], config: RecordingConfig
) -> Study:
    """The untrained control is a GRU that is driven by the directions of the recorded moves."""
    closed = [(trial, each) for trial, each in zip(trials, found, strict=True) if each]
    if trials[0].positions is None or not closed:
        needs = "trials that end on a loop" if not closed else "positions: x and y at each step"
        return Unavailable(needs, verdicts=[], arrays={})
    paths = [_path(trial, each.period) for trial, each in closed]
    moves = [np.diff(path, axis=0) @ _MOVES.T for path in paths]
    drives = [Drive(np.eye(len(_MOVES), dtype="f")[m.argmax(1)], m.argmax(1)) for m in moves]
    control = Policy(len(_MOVES), len(_MOVES), hidden_size=_CONTROL_SIZE, seed=config.seed)
    first, numbers = control.initial_state(len(drives)), np.arange(len(drives))
    driven = settle(Driver(control, drives), first, numbers, tolerance=1e-5, max_steps=10_000)
    vectors = {
        "centroid": np.array([_loop(trial, each.period).mean(0) for trial, each in closed]),
        "untrained_centroid": driven.centroid.float().numpy(),
    }
    counts = np.array([drive.observations.sum(0) for drive in drives])
    cycles = Harvest.grouped(
        len(trials), [each.mismatch for _, each in closed], counts, paths, vectors
    )
    weight, bias = (part.double().numpy(force=True) for part in control.head.parameters())
    return align_cycles(cycles, weight, bias, config.alignment, np.random.default_rng(config.seed))


def _loop(trial: Trial, period: int) -> np.ndarray:
    return mean_loop(trial.states[len(trial.states) // 2 :], period)


def _path(trial: Trial, period: int) -> np.ndarray:
    """The last period, in rows and columns from the trial's start. It ends where it is furthest."""
    assert trial.positions is not None
    places = (trial.positions[-period:] - trial.positions[0])[:, ::-1] * (-1, 1)
    places = np.roll(places, -np.argmax(np.hypot(*places.T)), 0)
    return np.concatenate([places, places[:1]])


def _example(trial: Trial, period: int) -> Arrays:
    states = _loop(trial, period)
    project = projection(states if period > 2 else trial.states, 3)
    arrays = {
        "states": states,
        "loop": project(states),
        "approach": project(trial.states[: 4 * period]),
    }
    if trial.positions is None:
        return arrays | {"components": project(trial.states[-3 * period :])}
    return arrays | {"path": trial.positions[-period:], "whole_path": trial.positions}
