"""Runs of the spiking network's two lessons: holding a cue, and moving to the next symbol."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.kernels.controller import (
    ABORT,
    GO,
    GO_NO_LEARN,
    WAIT,
    Controller,
    choose,
    describe,
    reward,
    silent_share,
)
from rayexp.custom_models.kernels.digest import SOURCE_DIGEST
from rayexp.custom_models.kernels.spikes import (
    CLOSED,
    WIDTH,
    Floats,
    Physics,
    Reach,
    Tape,
    Weights,
    advance,
    prepare_gate,
    reinforce,
)
from rayexp.custom_models.kernels.vectors import bare, load_pair, store, total

Integers = NDArray[np.int64]
Scores = NDArray[np.float64]

CUE_STEPS, RELEASE_STEPS, SAMPLE_STEPS = 40, 20, 10
RECENT = 200  # scores that the stop rule averages
NOTHING = -1  # no cue, or no answer
FRESH, RECUED, UNCUED = range(3)  # how a transition starts: reset and cued, cued, or as it stands

TRANSITION = np.dtype(
    [
        ("start", "i4"),
        ("target", "i4"),
        ("gate", "i4"),  # 0 counts up, 1 down
        ("entry", "i4"),
        ("draws", "f4", 2),  # uniform numbers for the controller
        # What happened:
        ("action", "i4"),
        ("onset", "i4"),  # the tape's row when the gate opened
        ("answer", "i4"),
        ("tail_silence", "f4"),
    ]
)
_ZERO = np.float32(0)


class Timing(NamedTuple):
    """Steps before, in and after the gate. Spans count from its opening."""

    settle: int
    gate: int
    free: int
    tail: int
    scored: tuple[int, int]
    taught: tuple[int, int]


class Rates(NamedTuple):
    weights: np.float32
    readout: np.float32
    prototypes: np.float32


@bare()
def _mean(tape: Tape, first: int, last: int, out: Floats) -> None:
    activity, share = tape.activity, np.float32(1 / (last - first))
    for unit in range(0, len(out), WIDTH):
        summed = load_pair(out, (0,), 0)
        for step in range(first, last):
            summed = summed + load_pair(activity, (step, unit), WIDTH)
        store(out, (unit,), WIDTH, share * summed)


@bare()
def _dot(a: Floats, b: Floats) -> float:
    summed = load_pair(a, (0,), 0)
    for unit in range(0, len(a), WIDTH):
        summed = summed + load_pair(a, (unit,), WIDTH) * load_pair(b, (unit,), WIDTH)
    return total(summed)


@bare()
def _decode(rows: Floats, pattern: Floats, by_cosine: bool) -> int:
    """The row that best matches `pattern`; the first, if several do."""
    if by_cosine and _dot(pattern, pattern) <= 1e-8:
        return NOTHING
    best, choice = -np.inf, NOTHING
    for symbol in range(len(rows)):
        match = _dot(rows[symbol], pattern)
        if by_cosine:
            match /= np.sqrt(_dot(rows[symbol], rows[symbol]))
        if match > best:
            best, choice = match, symbol
    return choice


@bare()
def _held(weights: Weights, tape: Tape, first: int, last: int, pattern: Floats) -> int:
    """The nearest prototype over these steps, unless they average under one spike each."""
    _mean(tape, first, last, pattern)
    spikes = 0
    for step in range(first, last):
        spikes += tape.fired[step]
    return _decode(weights.prototypes, pattern, True) if spikes >= last - first else NOTHING


@bare()
def _teach_readout(readout: Floats, pattern: Floats, target: int, rate: np.float32) -> None:
    for symbol in range(len(readout) if rate else 0):
        error = rate * np.float32((symbol == target) - _dot(readout[symbol], pattern))
        for unit in range(len(pattern)):
            readout[symbol, unit] += error * pattern[unit]


@bare()
def _reset(state: Floats) -> None:
    for row in range(len(state)):
        for unit in range(state.shape[1]):
            state[row, unit] = 0


@bare()
def _reached(scores: Scores, count: int, target: float, least: int) -> bool:
    summed = 0.0
    for place in range(max(count - RECENT, 0), count):
        summed += scores[place]
    return count >= least and summed / min(count, RECENT) >= target - 1e-12


@cache
def kernels() -> Any:
    """The compiled entry points, which release the GIL."""
    digest = SOURCE_DIGEST
    compiled = bare(cache=True, nogil=True)

    @compiled
    def run(
        weights: Weights, physics: Physics, tape: Tape, steps: int, cue: int, pattern: Floats
    ) -> int:
        """Run with the gate closed. Return the symbol held at the end, and its `pattern`."""
        _ = digest
        advance(weights, physics, tape, np.int64(0), steps, cue, np.int64(CLOSED), _ZERO)
        return _held(weights, tape, max(steps - SAMPLE_STEPS, 0), steps, pattern)

    @compiled
    def scale(matrix: Floats, reach: Reach, row_sum: np.float32, zeros: Floats) -> None:
        _ = digest
        reinforce(matrix, zeros, reach, zeros[0], zeros[0], row_sum)

    @compiled
    def imprint(
        weights: Weights,
        physics: Physics,
        tape: Tape,
        rates: Rates,
        published: bool,
        symbols: Integers,
        scores: Scores,
        span: tuple[int, int],
        stop: tuple[float, int],
        pattern: Floats,
    ) -> int:
        """Phase A for `symbols` in `span`. Return the count so far if it stopped, or else 0."""
        _ = digest
        zero, none, closed = np.int64(0), np.int64(NOTHING), np.int64(CLOSED)
        cued, released = np.int64(CUE_STEPS), np.int64(RELEASE_STEPS)
        end = cued + released
        for place in range(span[0], span[1]):
            symbol = symbols[place]
            _reset(tape.state)
            each_step = rates.weights if published else _ZERO
            advance(weights, physics, tape, zero, cued, symbol, closed, each_step)
            _mean(tape, cued - SAMPLE_STEPS, cued, pattern)
            root = np.sqrt(rates.weights - each_step)
            for unit in range(len(pattern)):
                pattern[unit] *= root
            reinforce(
                weights.hold, weights.hold_mask, weights.reach, pattern, pattern, physics.hold_sum
            )
            advance(weights, physics, tape, cued, released, none, closed, _ZERO)

            if published:
                _mean(tape, zero, end, pattern)
                answer = _decode(weights.readout, pattern, np.bool_(False))
            else:
                answer = _held(weights, tape, end - SAMPLE_STEPS, end, pattern)
            _teach_readout(weights.readout, pattern, symbol, rates.readout)
            prototype = weights.prototypes[symbol]
            share = rates.prototypes if _dot(prototype, prototype) else np.float32(1)
            for unit in range(len(pattern)):
                prototype[unit] += share * (pattern[unit] - prototype[unit])
            scores[place] = answer == symbol
            if _reached(scores, place + 1, stop[0], stop[1]):
                return place + 1
        return 0

    @compiled
    def count(
        weights: Weights,
        physics: Physics,
        tape: Tape,
        timing: Timing,
        rates: Rates,
        published: bool,
        controller: Controller,
        transitions: NDArray[Any],
        bounds: Integers,
        scores: Scores,
        span: tuple[int, int],
        stop: tuple[float, int],
        stale: NDArray[np.bool_],
        patterns: Floats,
    ) -> int:
        """The counts in `span`, each being `transitions` between two `bounds`. Ends as `imprint`.

        `stale` marks the gates whose weights changed since they were last summed.
        """
        _ = digest
        before, after, error = patterns[0], patterns[1], patterns[2]
        zero, none, closed = np.int64(0), np.int64(NOTHING), np.int64(CLOSED)
        for number in range(span[0], span[1]):
            right = 0
            for place in range(bounds[number], bounds[number + 1]):
                move = transitions[place]
                gate, target, onset = np.int64(move.gate), np.int64(move.target), zero
                action = GO
                if move.entry == FRESH:
                    _reset(tape.state)
                if move.entry != UNCUED:
                    cued, start = np.int64(CUE_STEPS), np.int64(move.start)
                    advance(weights, physics, tape, zero, cued, start, closed, _ZERO)
                    if controller.actions:
                        sample = tape.mass[cued - SAMPLE_STEPS : cued]
                        describe(controller, sample, len(sample))
                        action = choose(controller, move.draws[0], move.draws[1])
                    uncued = timing.settle + (controller.wait if action == WAIT else 0)
                    if uncued:
                        advance(weights, physics, tape, cued, uncued, none, closed, _ZERO)
                    onset = cued + uncued
                    _mean(tape, onset - SAMPLE_STEPS, onset, before)
                move.action, move.onset = action, onset
                if action == ABORT:
                    move.answer, move.tail_silence = NOTHING, 1
                    reward(controller, action, -1.0)
                    continue

                if stale[gate]:
                    prepare_gate(weights, physics, gate)
                    stale[gate] = False
                advance(weights, physics, tape, onset, timing.gate, none, gate, _ZERO)
                end = onset + timing.gate
                if timing.free:
                    advance(weights, physics, tape, end, timing.free, none, closed, _ZERO)
                    end += timing.free
                first, last = timing.scored
                answer = _held(weights, tape, onset + first, onset + last, after)
                if published:
                    answer = _decode(weights.readout, after, np.bool_(False))
                move.answer = answer
                move.tail_silence = silent_share(tape.mass[end - timing.tail : end])
                right += answer == target

                if controller.actions and move.entry != UNCUED:
                    describe(controller, tape.mass[onset:end], timing.tail)
                    reward(controller, action, 1.0 if answer == target else -0.2)
                if action != GO_NO_LEARN:
                    if timing.taught != timing.scored:
                        _mean(tape, onset + timing.taught[0], onset + timing.taught[1], after)
                    _teach_readout(weights.readout, after, target, rates.readout)
                    if rates.weights:
                        for unit in range(len(error)):
                            missed = weights.prototypes[target, unit] - after[unit]
                            error[unit] = rates.weights * missed
                        moves = weights.moves[gate]
                        reinforce(
                            moves, weights.move_mask, weights.reach, before, error, physics.move_sum
                        )
                        stale[gate] = True
            scores[number] = right / (bounds[number + 1] - bounds[number])
            if _reached(scores, number + 1, stop[0], stop[1]):
                return number + 1
        return 0

    return _Kernels(run, scale, imprint, count)


class _Kernels(NamedTuple):
    run: Any
    scale: Any
    imprint: Any
    count: Any
