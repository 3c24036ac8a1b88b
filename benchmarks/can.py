"""Phase C of the spiking network with learning on, on one core, in steps per CPU-second."""

import time
from statistics import median

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.dense_can import DenseNetwork
from benchmarks.timing import alone
from rayexp.can.config import can_config
from rayexp.custom_models.attractor.curriculum import form_symbols
from rayexp.custom_models.attractor.simulation import Simulation
from rayexp.custom_models.attractor.wiring import cue_images

# The paper's JavaScript, measured once on a core of an AMD EPYC. It is not run here.
REFERENCE = {"reference implementation (recorded)": 10_500}
CASES = {
    "ring-published": ("ring-published", {}, 1000),
    "snake-published": ("snake-published", {}, 1000),
    "ring": ("ring", {}, 1000),
    "ring, 30 symbols": ("ring", {"network.symbols": 30}, 200),
}


def timed(preset, overrides, transitions, *, dtype=None):
    """Each repeat starts from the same Phase A. With a `dtype`, dense NumPy does the work."""
    settings = can_config(preset, overrides).plain
    start, _ = form_symbols(settings)
    random, timing = np.random.default_rng(0), settings.transition
    symbols = random.integers(settings.network.symbols, size=transitions)

    def ours():
        simulation = Simulation(start.copy(), settings, "benchmark")
        return simulation.play(simulation.schedule(symbols), learn=True).mean()

    def dense():
        cues = cue_images(settings.network.cues, settings.network.symbols)

        def noise():
            return random.standard_normal(start.neurons, dtype)

        network = DenseNetwork(start.matrices(), cues, settings, noise, dtype=dtype)
        return np.mean([network.transition(s) == (s + 1) % len(cues) for s in symbols])

    rates = []
    with threadpool_limits(1):
        for _ in range(1 if dtype else 8):
            began = time.process_time()
            accuracy = (dense if dtype else ours)()
            steps = transitions * (40 + timing.settle_steps + timing.horizon)
            rates.append(steps / (time.process_time() - began))
    return median(rates), float(accuracy)


def run():
    cases = {}
    for name, work in CASES.items():
        headline = name == "ring-published"
        rate, accuracy = alone(timed, *work)
        peers, accuracies = {}, {"rayexp": accuracy}
        for dtype in np.float32, np.float64:
            peer = f"dense NumPy, {dtype.__name__}"
            peers[peer], accuracies[peer] = alone(timed, *work, dtype=dtype)
        cases[name] = {"headline": headline, "rayexp": rate, "peers": peers}
        cases[name]["training_accuracy"] = accuracies
        if headline:
            peers |= REFERENCE
            cases[name]["over_reference"] = rate / max(REFERENCE.values())
    return {"unit": "steps/CPU-s", "cases": cases}
