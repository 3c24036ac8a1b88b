"""A network under one set of physics, with its own noise: the one way to run it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.attractor.network import Network, padded, random_for
from rayexp.custom_models.attractor.settings import AttractorSettings, Dynamics
from rayexp.custom_models.attractor.wiring import cue_images
from rayexp.custom_models.kernels import spikes
from rayexp.custom_models.kernels.controller import ABORT, ACTIONS, FEATURES, Controller
from rayexp.custom_models.kernels.lessons import (
    CUE_STEPS,
    FRESH,
    NOTHING,
    RELEASE_STEPS,
    TRANSITION,
    Integers,
    Rates,
    Scores,
    Timing,
    kernels,
)
from rayexp.custom_models.kernels.noise import new_noise

Transitions = NDArray[Any]  # of TRANSITION

NEVER = np.inf  # as a target: don't stop early
_BUMP_NEURONS = 200  # inhibition is per this many, so a bump meets as much in any size of network
_CALL_STEPS = 2**15  # between chances for Ctrl-C
_RUN_STEPS = 256


class Simulation:
    """Making one scales the network's rows to the physics' sums.

    `dynamics` stands in for `settings.physics` in the published Phase A, whose activity is `spike`.
    """

    def __init__(
        self,
        network: Network,
        settings: AttractorSettings,
        purpose: str,
        dynamics: Dynamics | None = None,
    ) -> None:
        self.network, self.settings = network, settings
        self.random = random_for(settings.seed, purpose)
        physics, timing, neurons = settings.physics, settings.transition, network.neurons
        activity = "spike" if dynamics else physics.activity
        dynamics = dynamics or physics
        self._physics = spikes.Physics(
            inhibition=np.float32(dynamics.k_inhib / _BUMP_NEURONS),
            threshold=np.float32(dynamics.v_th),
            alpha=np.float32(dynamics.alpha),
            beta=np.float32(physics.beta),
            noise=np.float32(settings.network.noise),
            hold_sum=np.float32(dynamics.w_attr),
            move_sum=np.float32(physics.w_next),
            displacement=np.float32(timing.displacement),
            activity=spikes.ACTIVITIES.index(activity),
            wraps=settings.network.topology == "ring",
        )
        self._timing = Timing(
            timing.settle_steps,
            timing.gate_steps,
            timing.free_steps,
            timing.tail_steps,
            timing.span(timing.eval_window),
            timing.span(timing.learn_window),
        )
        self._steps = CUE_STEPS + timing.settle_steps + timing.horizon
        rows = max(self._steps + settings.controller.wait_steps, _RUN_STEPS)
        self.tape = spikes.Tape(
            state=padded(spikes.STATE_ROWS, neurons),
            activity=padded(rows, neurons),
            mass=np.zeros(rows, "f"),
            fired=np.zeros(rows, int),
            spikes=np.zeros((rows, -(-neurons // 64)), int),
            sources=np.zeros(neurons + 1, int),
            noise=new_noise(self.random, neurons),
        )
        self._patterns, self._stale = padded(3, neurons), np.ones(2, bool)

        weights, zeros = network.weights, padded(1, max(network.inputs.shape))
        pixels = np.tile(np.arange(len(network.inputs)), (len(weights.reach), 1))
        for matrix, reach, row_sum in (
            (network.inputs, pixels, dynamics.w_in),
            (weights.hold, weights.reach, dynamics.w_attr),
            *((move, weights.reach, physics.w_next) for move in weights.moves),
        ):
            kernels().scale(matrix, reach, np.float32(row_sum), zeros)
        for symbol, lit in enumerate(cue_images(settings.network.cues, settings.network.symbols)):
            weights.cues[symbol, :neurons] = network.inputs[lit, :neurons].sum(0)

    @property
    def state(self) -> spikes.Floats:
        """Rows: voltage, trace, and the spikes of the last two steps. It may be written to."""
        return self.tape.state[:4, : self.network.neurons]

    @property
    def pattern(self) -> spikes.Floats:
        """The mean activity over the last 10 steps of `run`."""
        return self._patterns[0, : self.network.neurons].copy()

    def raster(self, steps: int) -> NDArray[np.bool_]:
        """`[steps, neurons]`: the spikes at the start of the tape."""
        words = self.tape.spikes[:steps].view(np.uint8)
        return np.unpackbits(words, 1, self.network.neurons, "little").view(bool)

    def run(self, steps: int, cue: int = NOTHING) -> int:
        """Run on with the gate closed. Return the symbol that is held at the end, or `NOTHING`.

        The tape then starts with the last 256 steps, or with all if they were fewer.
        """
        fixed = self.network.weights, self._physics, self.tape
        for left in reversed(range(steps, 0, -_RUN_STEPS)):
            held = kernels().run(*fixed, min(left, _RUN_STEPS), cue, self._patterns[0])
        return held

    def imprint(
        self, symbols: Integers, *, learn: bool = True, target: float = NEVER, least: int = 100
    ) -> Scores:
        """Phase A. Returns a score for each symbol shown before the stop rule was met."""
        settings, scores = self.settings, np.zeros(len(symbols))
        kept = 0.05 if settings.published else 0.2
        rates = _rates(learn, settings.training.eta_attr, settings.training.eta_out, kept)
        fixed = self.network.weights, self._physics, self.tape, rates, settings.published

        def call(span: tuple[int, int]) -> int:
            stop = float(target), least
            return kernels().imprint(*fixed, symbols, scores, span, stop, self._patterns[0])

        self._stale[:] = True
        return scores[: _in_spans(call, len(symbols), CUE_STEPS + RELEASE_STEPS)]

    def schedule(self, starts: Any, gates: Any = 0, entries: Any = FRESH) -> Transitions:
        """Transitions from `starts`: to the next symbol where `gates` is 0, and else back."""
        transitions = np.zeros(len(starts), TRANSITION)
        transitions["start"], transitions["gate"], transitions["entry"] = starts, gates, entries
        targets = transitions["start"] + 1 - 2 * transitions["gate"]
        transitions["target"] = targets % self.settings.network.symbols
        transitions["draws"] = self.random.random((len(starts), 2), np.float32)
        return transitions

    def play(
        self,
        transitions: Transitions,
        lengths: Integers | None = None,
        *,
        learn: bool,
        target: float = NEVER,
        may_abort: bool = False,
    ) -> Scores:
        """Run `transitions` and fill in what happened. Returns the accuracy of each count.

        A count is as many transitions as `lengths` says, or one. With `learn`, the controller
        starts afresh, and the run ends once the stop rule meets `target`.
        """
        settings, chosen = self.settings, self.settings.controller
        bounds = np.arange(len(transitions) + 1) if lengths is None else np.r_[0, lengths.cumsum()]
        scores = np.zeros(len(bounds) - 1)
        if learn:
            self.network.controller[:] = 0
        controller = Controller(
            ABORT + may_abort if chosen.kind == "bg" else 0,
            float(chosen.epsilon),
            float(chosen.temperature),
            chosen.wait_steps,
            chosen.sample_actions,
            float(learn),
            self.network.controller,
            np.zeros(FEATURES),
            np.zeros(len(ACTIONS)),
        )
        rates = _rates(learn, settings.training.eta_trans, settings.training.eta_out, 0)
        fixed = self.network.weights, self._physics, self.tape, self._timing, rates
        work = settings.published, controller, transitions, bounds, scores

        def call(span: tuple[int, int]) -> int:
            stop = float(target), 100
            return kernels().count(*fixed, *work, span, stop, self._stale, self._patterns)

        return scores[: _in_spans(call, len(scores), self._steps * bounds[1])]


def compile_kernels() -> None:
    """Compile them or load them from the cache now, so that threads and workers needn't race to."""
    settings = AttractorSettings()
    simulation = Simulation(Network.new(settings.network, 0), settings, "compiling")
    simulation.imprint(np.zeros(1, int))
    simulation.play(simulation.schedule([0]), learn=False)
    simulation.run(1)


def _rates(learn: bool, *rates: float) -> Rates:
    return Rates._make(np.array(rates, "f") * learn)


def _in_spans(call: Callable[[tuple[int, int]], int], count: int, steps_each: int) -> int:
    size = int(_CALL_STEPS // steps_each) + 1
    for first in range(0, count, size):
        if stopped := call((first, min(first + size, count))):
            return stopped
    return count
