"""The phases of training. A forms the symbols' states; B to E teach the moves between them."""

from dataclasses import dataclass

import numpy as np

from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.custom_models.attractor.simulation import NEVER, Simulation, Transitions
from rayexp.custom_models.kernels.lessons import FRESH, RECENT, RECUED, Integers, Scores

SWEEPS = 20  # through the symbols, in the attractor protocol's Phase A and in the published test


@dataclass(frozen=True)
class Phase:
    """The score of each showing or count while the network learned, and any transitions."""

    scores: Scores
    transitions: Transitions | None = None

    @property
    def training_accuracy(self) -> float:
        """The stop rule's mean."""
        return float(self.scores[-RECENT:].mean())


def form_symbols(settings: AttractorSettings) -> tuple[Network, Phase]:
    """Phase A on a new network. In the published protocol, this makes the snapshot."""
    network = Network.new(settings.network, settings.seed)
    if not settings.published:
        simulation = Simulation(network, settings, "A")
        return network, Phase(simulation.imprint(_sweeps(settings, SWEEPS)))

    simulation = Simulation(network, settings, "A", settings.phase_a)
    scores = [simulation.imprint(_uniform(simulation, 20_000), target=0.99, least=150)]
    for showings in [1] + [200] * 124:
        scores.append(simulation.imprint(_uniform(simulation, showings)))
        if simulation.imprint(_sweeps(settings, SWEEPS), learn=False).all():
            break
    return network, Phase(np.concatenate(scores))


def try_phase_a(settings: AttractorSettings, cap: int) -> Phase:
    """The start of the published Phase A, by which its physics are tuned."""
    network = Network.new(settings.network, settings.seed)
    simulation = Simulation(network, settings, "A", settings.phase_a)
    return Phase(simulation.imprint(_uniform(simulation, cap), target=0.99))


def teach(network: Network, settings: AttractorSettings) -> dict[str, Phase]:
    """Everything after Phase A, in place."""
    training, phases = settings.training, {}
    if settings.published:
        simulation = Simulation(network, settings, "rehearsal", settings.rehearsal)
        scores = simulation.imprint(_uniform(simulation, 2000), target=0.99)
        phases["rehearsal"] = Phase(np.r_[scores, simulation.imprint(_sweeps(settings, 50))])

    simulation = Simulation(network, settings, "moves")
    random, trials = simulation.random, training.transitions

    def phase(lengths: Integers, gates: Integers | int, recued: bool, target: float) -> Phase:
        transitions = _counts(simulation, lengths, gates, recued)
        target = target if settings.published else NEVER
        scores = simulation.play(transitions, lengths, learn=True, target=target)
        return Phase(scores, transitions[: lengths[: len(scores)].sum()])

    singles = np.ones(trials, int)
    if training.counting:
        phases["B"] = phase(random.integers(1, 6, training.counts), 0, True, 0.99)
    if training.directions == "joint":
        walks = np.full(-(-trials // training.walk_length), training.walk_length)
        phases["E"] = phase(walks, random.integers(2, size=walks.sum()), False, 1)
        return phases
    phases["C"] = phase(singles, 0, False, 1)
    if training.directions == "sequential":
        phases["D"] = phase(singles, 1, False, 1)
        phases["E"] = phase(singles, random.integers(2, size=trials), False, 1)
    return phases


def _counts(
    simulation: Simulation, lengths: Integers, gates: Integers | int, recued: bool
) -> Transitions:
    """Counts from uniform symbols, in which each transition is cued with the true symbol."""
    firsts = lengths.cumsum() - lengths
    moves = np.broadcast_to(1 - 2 * np.asarray(gates), int(lengths.sum()))
    travelled = moves.cumsum() - moves
    origins = _uniform(simulation, len(lengths)) - travelled[firsts]
    starts = (origins.repeat(lengths) + travelled) % simulation.settings.network.symbols
    entries = np.full(len(starts), RECUED if recued else FRESH)
    entries[firsts] = FRESH
    return simulation.schedule(starts, gates, entries)


def _uniform(simulation: Simulation, count: int) -> Integers:
    return simulation.random.integers(simulation.settings.network.symbols, size=count)


def _sweeps(settings: AttractorSettings, count: int) -> Integers:
    return np.tile(np.arange(settings.network.symbols), count)
