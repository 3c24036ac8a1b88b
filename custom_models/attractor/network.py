"""A network's weights: how they start, and their plain form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.attractor.settings import NetworkSettings
from rayexp.custom_models.attractor.wiring import SIDE, cue_images, distances
from rayexp.custom_models.kernels.controller import ACTIONS, FEATURES
from rayexp.custom_models.kernels.spikes import GROUP, WIDTH, Floats, Reach, Weights
from rayexp.custom_models.kernels.vectors import scratch

_PADDING = 32  # the same on every processor
_ABSENT = -1e4  # the drive that keeps padding from ever spiking


def random_for(seed: int, purpose: str) -> np.random.Generator:
    """Each purpose has its own stream, so that training and testing share no draws."""
    return np.random.default_rng([seed, crc32(purpose.encode())])


def padded(*shape: int) -> Floats:
    """Zeros whose last axis is rounded up to whole vectors."""
    width = -(-shape[-1] // _PADDING) * _PADDING
    return scratch(int(np.prod(shape[:-1])), width, np.dtype("f")).reshape(*shape[:-1], width)


def _reach(mask: NDArray[Any]) -> Reach:
    neurons = np.arange(len(mask))
    joined = padded(len(mask), len(mask)).T != 0
    joined[neurons] = mask
    for shift in GROUP, -GROUP:  # a displacement input's edges
        joined[np.roll(neurons, shift), neurons] = True
    blocks = joined.reshape(-1, WIDTH, len(mask)).any(1)
    return np.where(np.sort(blocks)[:, ::-1], np.argsort(~blocks, stable=True), -1)


@dataclass(frozen=True)
class Network:
    """Learning changes its arrays in place."""

    settings: NetworkSettings
    weights: Weights
    inputs: Floats  # W_in, as [pixels, targets]
    controller: NDArray[np.float64]

    @classmethod
    def new(cls, settings: NetworkSettings, seed: int) -> Self:
        random, neurons = random_for(seed, "weights"), settings.symbols * GROUP
        apart = distances(settings.topology, settings.symbols, settings.folds)
        start, lit = (
            random.normal(0, 0.01, apart.shape),
            cue_images(settings.cues, settings.symbols),
        )
        lit = lit.repeat(GROUP, axis=0)
        # In a larger image the faint weights are fainter, so that they keep their share of a row.
        faint = np.maximum(random.normal(0, 0.01, lit.shape), 0) * SIDE**2 / lit.shape[1]
        inputs = np.where(lit, random.normal(0.2, 0.05, lit.shape), faint)

        hold, hold_mask = start.copy(), apart <= (settings.radius or np.inf)
        move_mask = hold_mask | (random.random(apart.shape) < settings.long_range)
        if settings.kernel_width:
            hold = np.exp(-0.5 * (apart / settings.kernel_width) ** 2)
            np.fill_diagonal(hold_mask, False)
        np.fill_diagonal(hold, 0)
        move = (start + 0.1 * np.eye(neurons)) * move_mask
        matrices = {"W_attr": hold * hold_mask, "W_next": move, "W_prev": move, "W_in": inputs}
        return cls.of(settings, matrices | {"attr_mask": hold_mask, "next_mask": move_mask})

    @classmethod
    def of(cls, settings: NetworkSettings, matrices: Mapping[str, NDArray[Any]]) -> Self:
        """The inverse of `matrices`. What is left out is zero, or for a mask, all-to-all."""
        symbols, neurons = settings.symbols, settings.symbols * GROUP

        def mask(name: str) -> Floats:
            allowed = matrices.get(name, np.ones((neurons, 1))).T
            allowed = allowed[:1] if allowed.all() else allowed
            (stored := padded(*allowed.shape))[:, :neurons] = allowed
            return stored

        weights = Weights(
            hold=padded(neurons, neurons),
            moves=padded(2, neurons, neurons),
            gated=padded(2, neurons, neurons),
            hold_mask=mask("attr_mask"),
            move_mask=mask("next_mask"),
            reach=_reach(matrices.get("next_mask", np.ones((neurons, neurons)))),
            cues=padded(symbols + 1, neurons),
            prototypes=padded(symbols, neurons),
            readout=padded(symbols, neurons),
        )
        weights.cues[:, neurons:] = _ABSENT
        inputs = padded(matrices["W_in"].shape[1], neurons)
        network = cls(settings, weights, inputs, np.zeros((len(ACTIONS), FEATURES)))
        for name, view in network.matrices().items():
            if name in matrices and not name.endswith("_mask"):
                view[:] = matrices[name]
        return network

    @property
    def neurons(self) -> int:
        return len(self.weights.hold)

    def matrices(self) -> dict[str, NDArray[Any]]:
        """Views under the paper's names. `W[i, j]` is the weight from `j` to `i`."""
        weights, real = self.weights, slice(self.neurons)
        return {
            "W_attr": weights.hold.T[real],
            "W_next": weights.moves[0].T[real],
            "W_prev": weights.moves[1].T[real],
            "W_in": self.inputs.T[real],
            "W_out": weights.readout[:, real],
            "prototypes": weights.prototypes[:, real],
            "attr_mask": np.broadcast_to(weights.hold_mask, weights.hold.shape).T[real],
            "next_mask": np.broadcast_to(weights.move_mask, weights.hold.shape).T[real],
            "controller": self.controller,
        }

    def copy(self) -> Self:
        return self.of(self.settings, self.matrices())

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrays that come out of Ray's object store are read-only, and may not be aligned."""
        return self.of, (self.settings, self.matrices())
