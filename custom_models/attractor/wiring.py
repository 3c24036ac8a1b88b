"""The ring and the folded snake: as the images that cue each symbol, and as distances."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.kernels.spikes import GROUP

LIT_PIXELS, SIDE = 48, 16
ROW_GAP = 20  # between the snake's rows, in neuron spacings


@cache
def cue_images(topology: str, symbols: int) -> NDArray[np.bool_]:
    """`[symbols, pixels]`. Past 10 symbols the image grows, to keep about the same overlap."""
    order = np.arange(symbols)[:, None]
    if topology == "snake":
        rows = np.arange(max(symbols + 6, SIDE) * SIDE) // SIDE
        return (order <= rows) & (rows < order + LIT_PIXELS // SIDE)
    radius = 0.6 * max(symbols, 10)
    side = 2 * int(np.ceil(round(radius, 6))) + 4
    rows, columns = np.divmod(np.arange(side**2), side)
    angles, middle = 2 * np.pi * order / symbols, (side - 1) / 2
    # The rounding of sin(π) settles a tie in symbol 5, as it did in the reference's snapshots.
    across, down = middle + radius * np.cos(angles), middle + radius * np.sin(angles)
    squares = (columns - across) ** 2 + (rows - down) ** 2
    return squares.argsort(stable=True).argsort() < LIT_PIXELS


def distances(topology: str, symbols: int, folds: int) -> NDArray[np.float64]:
    """Between neurons: round the ring, or straight across the snake's `folds + 1` rows."""
    neurons = symbols * GROUP
    if topology == "ring":
        apart = np.abs(np.subtract.outer(*[np.arange(neurons, dtype=float)] * 2))
        return np.minimum(apart, neurons - apart)
    length = -(-neurons // (folds + 1))
    row, along = np.divmod(np.arange(neurons), length)
    places = np.where(row % 2, length - 1 - along, along) + 1j * ROW_GAP * row
    return np.abs(places[:, None] - places)
