"""Trains a spiking network and its no-learning control, and gives the verdict."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayexp.analysis import persistence
from rayexp.custom_models.attractor.curriculum import Phase, form_symbols, teach
from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.custom_models.kernels.controller import GO_NO_LEARN

_NO_MOVES = {"training.eta_trans": 0, "transition.displacement": 0}
_TRACED_STEPS, _RASTER_STEPS = 120, 480


@dataclass(frozen=True)
class Assessment:
    """`docs/attractors.md` defines each field. Only `training_accuracy` has learning on."""

    accuracy: float
    verdict: persistence.Outcome
    reason: str
    held_accuracy: float
    sustain: float
    recovery: float
    control_accuracy: float
    count_accuracy: float
    counts_without_error: int
    training_accuracy: float | None
    unlearned_share: float
    moves: dict[str, float]
    phase_lengths: dict[str, int]


@dataclass(frozen=True)
class Experiment:
    settings: AttractorSettings
    snapshot: Network
    network: Network
    phases: dict[str, Phase]
    trials: persistence.Trials
    assessment: Assessment

    def arrays(self) -> dict[str, NDArray[Any]]:
        """What the figures are drawn from."""
        settings, network, tested = self.settings, self.network, self.trials.transitions
        timing, symbols = settings.transition, settings.network.symbols
        # The last column is for silence, which an answer of -1 indexes.
        confusion = np.zeros((2, symbols, symbols + 1), int)
        for table, answers in zip(confusion, (tested["answer"], self.trials.ended_on), strict=True):
            np.add.at(table, (tested["target"], answers), 1)
        return {
            **{name: network.matrices()[name] for name in ("W_attr", "W_next")},
            **{f"scores/{name}": phase.scores for name, phase in self.phases.items()},
            **persistence.traces(network, settings, _TRACED_STEPS),
            **persistence.raster(network, settings, max(_RASTER_STEPS // timing.horizon, 2)),
            "confusion": confusion[0],
            "held_confusion": confusion[1],
            "gate_steps": np.array(timing.gate_steps),
            "window": np.array(timing.span(timing.eval_window)),
        }


def experiment(settings: AttractorSettings, snapshot: Network | None = None) -> Experiment:
    """Train from `snapshot`, which is left as it is, or else from Phase A on."""
    phases = {}
    if snapshot is None:
        snapshot, phases["A"] = form_symbols(settings)
    network, control, still = snapshot.copy(), snapshot.copy(), settings.changed(_NO_MOVES)
    phases |= teach(network, settings)
    if settings.published:  # its readout learns, and can relabel a bump that never moves
        teach(control, still)

    trials = persistence.free_runs(network, settings)
    control_accuracy = persistence.frozen_accuracy(control, still)
    counted = persistence.count_on(network, settings)
    last = list(phases.values())[-1]
    assert last.transitions is not None
    verdict, reason = persistence.judge(trials, control_accuracy)
    assessment = Assessment(
        accuracy=float(trials.right.mean()),
        verdict=verdict,
        reason=reason,
        held_accuracy=float(trials.held.mean()),
        sustain=float(trials.sustained.mean()),
        recovery=trials.recovery,
        control_accuracy=control_accuracy,
        count_accuracy=float(counted.mean()),
        counts_without_error=int(counted.all(0).cumprod().sum()),
        training_accuracy=last.training_accuracy if settings.published else None,
        unlearned_share=float(np.mean(last.transitions["action"] == GO_NO_LEARN)),
        moves=trials.by_move(trials.right),
        phase_lengths={name: len(phase.scores) for name, phase in phases.items()},
    )
    return Experiment(settings, snapshot, network, phases, trials, assessment)
