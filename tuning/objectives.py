"""How the megatuner scores a network. A candidate is a set of changes to the settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from rayexp.analysis import persistence
from rayexp.analysis.assessment import experiment
from rayexp.custom_models.attractor.curriculum import form_symbols, try_phase_a
from rayexp.custom_models.attractor.network import Network, random_for
from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.custom_models.attractor.simulation import Simulation, Transitions
from rayexp.custom_models.kernels.controller import ABORT
from rayexp.tuning.staged import Candidate

Metrics = dict[str, Any]

MIN_ACCURACY, MAX_COLLAPSE = 0.15, 0.7
_PHASE_A_CAP, _HOLD_STEPS, _REPEATS = 2500, 200, 2


def composite(accuracy: float, sustain: float, collapse: float) -> Metrics:
    if accuracy < MIN_ACCURACY:
        return {"rejected": f"accuracy under {MIN_ACCURACY}"}
    if collapse > MAX_COLLAPSE:
        return {"rejected": f"collapse over {MAX_COLLAPSE}"}
    return {"score": 0.9 * accuracy + 3 * sustain - 1.5 * collapse}


def collapse_of(answers: Any) -> float:
    """The share of all answers that the commonest symbol takes. Silence is no symbol."""
    return float(np.bincount(answers[answers >= 0], minlength=1).max() / max(len(answers), 1))


@dataclass(frozen=True)
class Examiner:
    """Its methods are objectives. `fixed` changes apply to every candidate, after its own."""

    settings: AttractorSettings
    snapshot: Network | None
    stage: str
    trials: int = 0
    fixed: Mapping[str, Any] = field(default_factory=dict)
    seeds: int = 1

    def phase_a(self, candidate: Candidate) -> Metrics:
        """The best accuracy wins, and then the fewest showings."""
        phase = try_phase_a(self._settings(candidate), _PHASE_A_CAP)
        accuracy, showings = phase.training_accuracy, len(phase.scores)
        score = accuracy - showings * 1e-9
        return {"score": score, "training_accuracy": accuracy, "showings": showings}

    def holding(self, candidate: Candidate) -> Metrics:
        """The guardrail: do its bumps stay where they were cued?"""
        settings = self._settings(candidate)
        repeats = -(-self.trials // settings.network.symbols)
        trials = persistence.holds_cues(self._start(settings), settings, repeats, _HOLD_STEPS)
        held = float(trials.held.mean())
        unstable = held < persistence.MOSTLY and "its bumps don't hold"
        metrics = {"hold_accuracy": held, "sustain": float(trials.sustained.mean())}
        return metrics | {"score": held, "rejected": unstable or None}

    def learning(self, candidate: Candidate) -> Metrics:
        """The published measure: accuracy while it learns, with the readout frozen."""
        _, played = self._trained(self._settings(candidate), frozen_readout=True)
        answered = played[played["action"] != ABORT]
        accuracy = float(np.sum(answered["answer"] == answered["target"]) / max(len(answered), 1))
        sustain, collapse = (
            1 - float(played["tail_silence"].mean()),
            collapse_of(answered["answer"]),
        )
        metrics = {"training_accuracy": accuracy, "trace_sustain": sustain, "collapse": collapse}
        return metrics | {"answered": len(answered)} | composite(accuracy, sustain, collapse)

    def lasting(self, candidate: Candidate) -> Metrics:
        """Frozen accuracy, after the free run and a kick and over a count, on each seed."""
        base, rows = self._settings(candidate), []
        # Far from the run's own seed, and so from the probe's.
        for seed in random_for(base.seed, self.stage).integers(2**32, 2**63, self.seeds).tolist():
            settings = base.changed({"seed": seed, "test.repeats": _REPEATS})
            network, _ = self._trained(settings, frozen_readout=False)
            trials = persistence.free_runs(network, settings)
            accuracy = (
                trials.recovered.mean() + persistence.count_on(network, settings).mean()
            ) / 2
            rows.append((accuracy, trials.sustained.mean(), collapse_of(trials.ended_on)))
        means = np.mean(rows, 0).tolist()
        return dict(zip(("accuracy", "sustain", "collapse"), means, strict=True)) | composite(
            *means
        )

    def probe(self, candidate: Candidate) -> Metrics:
        """All of `rayexp can train`."""
        found = vars(experiment(self._settings(candidate), self.snapshot).assessment)
        single = {
            key: value for key, value in found.items() if isinstance(value, str | int | float)
        }
        return single | {"score": found["accuracy"]}

    def _settings(self, candidate: Candidate) -> AttractorSettings:
        return self.settings.changed({**candidate, **self.fixed})

    def _start(self, settings: AttractorSettings) -> Network:
        if self.snapshot:
            return self.snapshot.copy()
        if not settings.published:
            return form_symbols(settings)[0]
        # Undo what the stages vary and the published Phase A doesn't read, so that one serves all.
        shared = self.settings.model_copy(update={"phase_a": settings.phase_a})
        return _snapshot(shared).copy()

    def _trained(
        self, settings: AttractorSettings, frozen_readout: bool
    ) -> tuple[Network, Transitions]:
        network = self._start(settings)
        if frozen_readout:
            settings = settings.changed({"training.eta_out": 0})
        simulation = Simulation(network, settings, self.stage)
        starts = simulation.random.integers(settings.network.symbols, size=self.trials)
        gates = simulation.random.integers(settings.training.gates, size=self.trials)
        played = simulation.schedule(starts, gates)
        simulation.play(played, learn=True, may_abort=settings.published)
        return network, played


@lru_cache(1)
def _snapshot(settings: AttractorSettings) -> Network:
    return form_symbols(settings)[0]
