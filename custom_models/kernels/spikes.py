"""The spiking network's step, and the change of its weights.

Matrices are stored `[source, target]`, with the targets padded to whole vectors, so that a spike
reads one contiguous row. `docs/attractor-model.md` has the equations.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from rayexp.custom_models.kernels.noise import Noise, draw
from rayexp.custom_models.kernels.vectors import (
    LANES,
    at_least,
    bare,
    clamp,
    load_pair,
    magnitude,
    nonzero_bits,
    store,
    total,
)

Floats = NDArray[np.float32]
# For each vector of targets, the sources that may have a weight to any; then -1 to fill the row.
Reach = NDArray[np.int64]

WIDTH = 2 * LANES
GROUP = 20  # neurons for each symbol
ACTIVITIES = "spike", "ema_spike", "ema_voltage"
CLOSED = -1  # the gate, when it is open in neither direction

# The rows of `Tape.state`. The first four are the network's state, and the rest follow from them.
VOLTAGE, TRACE, SPIKED, SPIKED_BEFORE, _CURRENT, _HELD, _HELD_BEFORE, _PICKED = range(8)
STATE_ROWS = 8

# An open gate scales the holding weights, the moving weights, inhibition and the threshold.
_HOLD_GAIN, _MOVE_GAIN, _INHIBITION_GAIN, _THRESHOLD_GAIN = np.array([0.3, 2.5, 0.8, 0.8], "f")
# A trace below `_FAINT` is set to 0, since arithmetic on denormal numbers is slow.
_ZERO, _ONE, _FAINT, _TINY, _UNSCALED = np.array([0, 1, 1e-12, 1e-24, 1e-4], "f")


class Weights(NamedTuple):
    hold: Floats  # W_attr
    moves: Floats  # [2, ...]: W_next and W_prev
    gated: Floats  # [2, ...]: all that is in force while each gate is open
    hold_mask: Floats
    move_mask: Floats
    reach: Reach
    cues: Floats  # [symbols + 1, targets]: W_in x, and last the row for no cue
    prototypes: Floats  # [symbols, targets]
    readout: Floats  # [symbols, targets]


class Physics(NamedTuple):
    inhibition: np.float32  # for each unit of summed activity
    threshold: np.float32
    alpha: np.float32
    beta: np.float32
    noise: np.float32
    hold_sum: np.float32
    move_sum: np.float32
    displacement: np.float32
    activity: int  # a place in ACTIVITIES
    wraps: bool


class Tape(NamedTuple):
    """The network's state, and what it did at each step since the last rewind."""

    state: Floats  # [STATE_ROWS, targets]
    activity: Floats  # [steps, targets]
    mass: Floats  # summed activity
    fired: NDArray[np.int64]  # the number of spikes
    spikes: NDArray[np.int64]  # [steps, words]: a bit for each neuron
    sources: NDArray[np.int64]  # room for one step's spiking neurons
    noise: Noise


@bare()
def advance(
    weights: Weights,
    physics: Physics,
    tape: Tape,
    first: int,
    steps: int,
    cue: int,
    gate: int,
    hebbian_rate: np.float32,
) -> None:
    """Run `steps` steps, recorded from row `first` of the tape on. A `cue` of -1 is none.

    The recurrent current W r is kept up to date from the spikes alone: it decays as r does, a
    spike adds its row of W, and so does a refractory neuron, whose trace doesn't decay.
    `hebbian_rate` is for the activity `spike`, with the gate closed.
    """
    state, activity, spikes, sources = tape.state, tape.activity, tape.spikes, tape.sources
    streams, normals, used = tape.noise
    cues, matrix = weights.cues, weights.hold
    inhibition, threshold = physics.inhibition, physics.threshold
    if gate != CLOSED:
        matrix = weights.gated[gate]
        inhibition, threshold = inhibition * _INHIBITION_GAIN, threshold * _THRESHOLD_GAIN
    neurons, padded = matrix.shape
    cue %= len(cues)
    graded, traced = physics.activity == 2, physics.activity != 0
    beta = physics.beta if traced else _ONE
    holding = beta if traced else _ZERO

    mass = _ZERO
    for neuron in range(neurons):
        mass += state[TRACE, neuron]
    _project(matrix, state, TRACE, _CURRENT, sources)
    for refractory, held in (SPIKED, _HELD), (SPIKED_BEFORE, _HELD_BEFORE):
        for neuron in range(neurons):
            state[_PICKED, neuron] = state[TRACE, neuron] * state[refractory, neuron]
        _project(matrix, state, _PICKED, held, sources)

    for step in range(first, first + steps):
        drawn, inhibited = draw(streams, normals, used, neurons), inhibition * mass
        masses = load_pair(state, (0, 0), 0)
        for word in range(spikes.shape[1]):
            spikes[step, word] = 0
        for unit in range(0, padded, WIDTH):
            spiked = load_pair(state, (SPIKED, unit), WIDTH)
            ready = _ONE - spiked - load_pair(state, (SPIKED_BEFORE, unit), WIDTH)
            voltage = (
                physics.alpha * load_pair(state, (VOLTAGE, unit), WIDTH)
                + load_pair(state, (_CURRENT, unit), WIDTH)
                + physics.noise * load_pair(normals, (drawn + unit,), WIDTH)
                + (load_pair(cues, (cue, unit), WIDTH) - inhibited)
            )
            spike = ready * at_least(voltage, threshold)
            trace = spike
            if traced:
                trace = load_pair(state, (TRACE, unit), WIDTH)
                goal = clamp(voltage / threshold, _ZERO, _ONE) if graded else spike
                trace = trace + beta * ready * (goal - trace)
                trace = trace * at_least(trace, _FAINT)
            store(state, (VOLTAGE, unit), WIDTH, (ready - spike) * voltage)
            store(state, (TRACE, unit), WIDTH, trace)
            store(state, (SPIKED, unit), WIDTH, spike)
            store(state, (SPIKED_BEFORE, unit), WIDTH, spiked)
            store(activity, (step, unit), WIDTH, trace)
            spikes[step, unit >> 6] |= nonzero_bits(spike) << (unit & 63)
            masses = masses + trace
        tape.mass[step] = mass = total(masses)

        count = 0
        for word in range(spikes.shape[1]):
            bits = spikes[step, word]
            while bits:
                sources[count] = 64 * word + trailing_zeros(bits)
                count += 1
                bits &= bits - 1
        tape.fired[step] = count

        if graded:
            _project(matrix, state, TRACE, _CURRENT, sources)
        else:
            _deliver(matrix, state, sources, count, beta, holding)
        if hebbian_rate and count:
            _pair_spikes(matrix, weights.hold_mask, state, hebbian_rate)


@bare(forceinline=True)
def _deliver(
    matrix: Floats,
    state: Floats,
    sources: NDArray[np.int64],
    count: int,
    beta: np.float32,
    holding: np.float32,
) -> None:
    for unit in range(0, matrix.shape[1], WIDTH):
        arriving = held = load_pair(state, (0, 0), 0)
        for place in range(count):
            source = np.uint64(sources[place])
            row = load_pair(matrix, (np.int64(source), unit), WIDTH)
            arriving, held = arriving + row, held + state[TRACE, source] * row
        last = load_pair(state, (_HELD, unit), WIDTH)
        kept = (_ONE - beta) * load_pair(state, (_CURRENT, unit), WIDTH) + _TINY
        refractory = last + load_pair(state, (_HELD_BEFORE, unit), WIDTH)
        store(state, (_CURRENT, unit), WIDTH, kept + beta * arriving + holding * refractory)
        store(state, (_HELD_BEFORE, unit), WIDTH, last)
        store(state, (_HELD, unit), WIDTH, held)


@bare()
def _project(matrix: Floats, state: Floats, row: int, out: int, sources: NDArray[np.int64]) -> None:
    """`state[out] = state[row] @ matrix`."""
    count = 0
    for source in range(len(matrix)):
        sources[count] = source
        count += state[row, source] != 0
    for unit in range(0, matrix.shape[1], WIDTH):
        current = load_pair(state, (0, 0), 0)
        for place in range(count):
            source = sources[place]
            current = current + state[row, source] * load_pair(matrix, (source, unit), WIDTH)
        store(state, (out, unit), WIDTH, current)


@bare()
def _pair_spikes(matrix: Floats, mask: Floats, state: Floats, rate: np.float32) -> None:
    for source in range(len(matrix)):
        if state[SPIKED_BEFORE, source]:
            for unit in range(0, matrix.shape[1], WIDTH):
                allowed = load_pair(mask, (min(source, len(mask) - 1), unit), WIDTH)
                change = rate * allowed * load_pair(state, (SPIKED, unit), WIDTH)
                store(
                    matrix, (source, unit), WIDTH, load_pair(matrix, (source, unit), WIDTH) + change
                )


@bare()
def reinforce(
    matrix: Floats, mask: Floats, reach: Reach, before: Floats, after: Floats, row_sum: np.float32
) -> None:
    """Add `before` times `after` inside `mask`; then scale each target's L1 norm to `row_sum`.

    A `mask` of one row stands for every source.
    """
    last = len(mask) - 1
    for unit in range(0, matrix.shape[1], WIDTH):
        change, norm = load_pair(after, (unit,), WIDTH), load_pair(after, (0,), 0)
        for source in reach[unit // WIDTH]:
            if source < 0:
                break
            allowed = change * load_pair(mask, (min(source, last), unit), WIDTH)
            row = load_pair(matrix, (source, unit), WIDTH) + before[source] * allowed
            store(matrix, (source, unit), WIDTH, row)
            norm = norm + magnitude(row)
        scaled = at_least(norm, _UNSCALED)
        factor = scaled * row_sum / (norm + (_ONE - scaled)) + (_ONE - scaled)
        for source in reach[unit // WIDTH]:
            if source < 0:
                break
            row = factor * load_pair(matrix, (source, unit), WIDTH)
            store(matrix, (source, unit), WIDTH, row * at_least(magnitude(row), _TINY))


@bare()
def prepare_gate(weights: Weights, physics: Physics, gate: int) -> None:
    """Sum the weights that an open gate puts in force, after any of them changed."""
    hold, move, gated = weights.hold, weights.moves[gate], weights.gated[gate]
    neurons, padded = hold.shape
    for unit in range(0, padded, WIDTH):
        for source in weights.reach[unit // WIDTH]:
            if source < 0:
                break
            holding = _HOLD_GAIN * load_pair(hold, (source, unit), WIDTH)
            moving = _MOVE_GAIN * load_pair(move, (source, unit), WIDTH)
            store(gated, (source, unit), WIDTH, holding + moving)
    for source in range(neurons if physics.displacement else 0):
        target = source + (-GROUP if gate else GROUP)
        if physics.wraps or 0 <= target < neurons:
            gated[source, target % neurons] += physics.displacement
