"""Tests a frozen spiking network: does it move to the right symbol, and does that state last?"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.custom_models.attractor.simulation import Simulation, Transitions
from rayexp.custom_models.kernels.lessons import (
    CUE_STEPS,
    FRESH,
    NOTHING,
    SAMPLE_STEPS,
    UNCUED,
)

Flags = NDArray[np.bool_]
Outcome = Literal["attractor", "transient", "failed"]

KICKED_SHARE, RECOVERY_STEPS = 0.25, 100
MOSTLY, HALF = 0.9, 0.5  # the verdict's two bars


@dataclass(frozen=True)
class Trials:
    """Transitions, and what became of each after the free run."""

    transitions: Transitions
    ended_on: NDArray[np.int64]  # the symbol that was held
    recovered: Flags

    @property
    def right(self) -> Flags:
        return self.transitions["answer"] == self.transitions["target"]

    @property
    def held(self) -> Flags:
        return self.ended_on == self.transitions["target"]

    @property
    def sustained(self) -> Flags:
        return self.ended_on != NOTHING

    @property
    def recovery(self) -> float:
        """Of the states that were held, the share that came back from the kick."""
        return float(self.recovered.sum() / (self.held.sum() or 1))

    def by_move(self, flags: Flags) -> dict[str, float]:
        names = np.array([f"{start}→{end}" for start, end in self.transitions[["start", "target"]]])
        return {str(name): float(flags[names == name].mean()) for name in dict.fromkeys(names)}


def every_move(simulation: Simulation, repeats: int) -> Transitions:
    """Each transition that was taught, `repeats` times."""
    settings = simulation.settings
    shape = settings.training.gates, settings.network.symbols, repeats
    gate, start, _ = np.indices(shape).reshape(3, -1)
    return simulation.schedule(start, gate)


def frozen_accuracy(network: Network, settings: AttractorSettings) -> float:
    simulation = Simulation(network, settings, "test")
    transitions = every_move(simulation, settings.test.repeats)
    return float(simulation.play(transitions, learn=False).mean())


def free_runs(network: Network, settings: AttractorSettings) -> Trials:
    """Each transition is followed by a free run with the gate closed, and then by a kick."""
    simulation = Simulation(network, settings, "test")
    transitions = every_move(simulation, settings.test.repeats)
    ended_on, recovered = np.zeros(len(transitions), int), np.zeros(len(transitions), bool)
    for place, target in enumerate(transitions["target"]):
        simulation.play(transitions[place : place + 1], learn=False)
        ended_on[place] = simulation.run(settings.test.free_steps)
        recovered[place] = ended_on[place] == target and _recovers(simulation, target)
    return Trials(transitions, ended_on, recovered)


def _recovers(simulation: Simulation, symbol: int) -> bool:
    """Silence some active neurons. Does the activity come at least halfway back?"""
    before = simulation.pattern
    active = np.flatnonzero(before >= before.max() / 2)
    kicked = simulation.random.permutation(active)[: int(np.ceil(KICKED_SHARE * len(active)))]
    simulation.state[:, kicked] = 0
    held = simulation.run(RECOVERY_STEPS)
    regained = simulation.pattern[kicked].sum() >= HALF * before[kicked].sum()
    return bool(held == symbol and regained)


def count_on(network: Network, settings: AttractorSettings) -> Flags:
    """`[symbols, counts]`: from one cue at each symbol, was each later step right?

    A network that was taught both directions takes a random walk.
    """
    simulation = Simulation(network, settings, "count")
    symbols, counts = settings.network.symbols, settings.test.counts
    gates = simulation.random.integers(settings.training.gates, size=(symbols, counts))
    transitions = _from_one_cue(simulation, np.arange(symbols), gates)
    return simulation.play(transitions, learn=False).reshape(symbols, counts) == 1


def _from_one_cue(simulation: Simulation, origins: Any, gates: Any) -> Transitions:
    moves = 1 - 2 * gates
    starts = (origins[:, None] + moves.cumsum(1) - moves) % simulation.settings.network.symbols
    entries = np.where(np.indices(gates.shape)[1], UNCUED, FRESH)
    return simulation.schedule(starts.ravel(), gates.ravel(), entries.ravel())


def holds_cues(network: Network, settings: AttractorSettings, repeats: int, steps: int) -> Trials:
    """Cue each symbol and run free, with no transition: the target is the cue itself."""
    simulation = Simulation(network, settings, "hold")
    shown = simulation.schedule(np.arange(settings.network.symbols).repeat(repeats))
    shown["target"] = shown["start"]
    for place, symbol in enumerate(shown["start"].tolist()):
        simulation.state[:] = 0
        simulation.run(CUE_STEPS, symbol)
        shown["answer"][place] = simulation.run(steps)
    return Trials(shown, shown["answer"].astype(int), np.zeros(len(shown), bool))


def judge(trials: Trials, control_accuracy: float) -> tuple[Outcome, str]:
    """The verdict, and the reason for it."""
    accuracy, right = trials.right.mean(), trials.right
    if accuracy < HALF:
        return "failed", f"Only {accuracy:.0%} of transitions are right."
    if control_accuracy > accuracy - HALF:
        return "transient", (
            f"A network that learned no moves scores {control_accuracy:.0%}, against "
            f"{accuracy:.0%}: the answers are a shortcut."
        )
    if (sustained := trials.sustained[right].mean()) < MOSTLY:
        return "transient", f"The spikes stop after {1 - sustained:.0%} of the right answers."
    if (held := trials.held[right].mean()) < MOSTLY:
        return "transient", f"The activity drifts away from {1 - held:.0%} of the right answers."
    if trials.recovery < MOSTLY:
        return "transient", f"{1 - trials.recovery:.0%} of the held states don't survive a kick."
    moves = trials.by_move(right & trials.held)
    if broken := [move for move, share in moves.items() if share < MOSTLY]:
        return "failed", f"It fails at {', '.join(broken)}, though its states are stable."
    return "attractor", "Every move is right, lasts through the free run, and survives a kick."


def traces(network: Network, settings: AttractorSettings, steps: int) -> dict[str, NDArray[Any]]:
    """`[trials, steps]` from the gate's opening: cosines to the prototypes, and spikes."""
    simulation = Simulation(network, settings, "traces")
    transitions = simulation.schedule(np.arange(settings.network.symbols).repeat(5))
    tape, neurons, horizon = simulation.tape, network.neurons, settings.transition.horizon
    prototypes = _unit(network.matrices()["prototypes"])
    found: dict[str, list[Any]] = {"to_start": [], "to_target": [], "fired": []}
    for place, (start, target) in enumerate(transitions[["start", "target"]].tolist()):
        simulation.play(transitions[place : place + 1], learn=False)
        rows = transitions["onset"][place] + np.arange(horizon)
        activity, fired = tape.activity[rows, :neurons], tape.fired[rows]
        simulation.run(steps)
        activity = _unit(np.r_[activity, tape.activity[:steps, :neurons]])
        found["to_start"].append(activity @ prototypes[start])
        found["to_target"].append(activity @ prototypes[target])
        found["fired"].append(np.r_[fired, tape.fired[:steps]])
    return {name: np.array(rows) for name, rows in found.items()}


def raster(network: Network, settings: AttractorSettings, counts: int) -> dict[str, NDArray[Any]]:
    """The spikes while it counts up from one cue of 0, and the steps at which the gate opened."""
    simulation = Simulation(network, settings, "raster")
    transitions = _from_one_cue(simulation, np.zeros(1, int), np.zeros((1, counts), int))
    horizon, pieces = settings.transition.horizon, []
    for place in range(counts):
        simulation.play(transitions[place : place + 1], learn=False)
        pieces.append(simulation.raster(transitions["onset"][place] + horizon))
    simulation.run(6 * SAMPLE_STEPS)
    return {
        "raster": np.concatenate([*pieces, simulation.raster(6 * SAMPLE_STEPS)]),
        "openings": transitions["onset"][0] + horizon * np.arange(counts),
    }


def _unit(rows: NDArray[Any]) -> NDArray[Any]:
    """Rows of length 1. Silent ones, which the prototype decoder won't answer for, are zero."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.divide(rows, lengths, out=np.zeros_like(rows), where=lengths > 1e-4)
