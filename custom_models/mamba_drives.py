"""A Mamba policy under periodic drives, in either precision.

Once its convolution has seen only the drive, all but the state-space state repeats with it. So
that is computed once for each step of each drive, and a trip is left with a linear recurrence.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from rayexp.custom_models.loop import Integers
from rayexp.custom_models.mamba import MambaCore

_STEPS_AT_ONCE = 2**12


class MambaDrives:
    """The drives lie end to end in `inputs`, `[steps, features]`, and have these `periods`."""

    def __init__(self, core: MambaCore, inputs: Tensor, periods: Integers) -> None:
        self._core, mixer = core, core.mixer
        self.buffered = mixer.memory.start // len(mixer.D)  # steps that the convolution remembers
        self._embedded = core.embedding(inputs)
        normed = core.norm(self._embedded)
        first, period = (
            np.repeat(v, periods)[:, None] for v in (periods.cumsum() - periods, periods)
        )
        earlier = np.arange(len(inputs))[:, None] - np.arange(self.buffered, 0, -1)
        projected = mixer.in_proj(normed).chunk(2, -1)[0]
        self._buffers = projected[first + (earlier - first) % period].flatten(1)
        after, *selected = mixer.select(self._buffers, normed[:, None])
        self._x, self._gate, dt, write, read = (part[:, 0].contiguous() for part in selected)
        self._after = after.flatten(1)
        tables = dt, dt * self._x, write, read, -mixer.A_log.exp().T.contiguous()
        self._tables = [table.numpy() for table in tables]

    def in_step(self, state: Tensor, first: Integers) -> bool:
        """Whether each row's convolution holds what its drive leaves there."""
        return torch.equal(state[:, : self._buffers.shape[1]], self._buffers[first])

    def finish(
        self, state: Tensor, kept: Tensor, summed: Tensor, first: Integers, period: Integers, t: int
    ) -> Iterator[tuple[Integers, Integers, Tensor]]:
        """Take the rows from step `t`, which all must have, to the end of their periods, in place.

        It yields the row, the place in the drives, and the core's output, for each of these steps.
        """
        core, buffer, counts = self._core, slice(self._buffers.shape[1]), period - t
        state[:, buffer], kept[:, buffer] = self._buffers[first], 0
        cuts = np.flatnonzero(np.diff(counts.cumsum() // _STEPS_AT_ONCE)) + 1
        for rows in np.split(np.arange(len(counts)), cuts):
            row = rows.repeat(counts[rows])
            place = first[row] + t + np.arange(len(row)) - np.searchsorted(row, row)
            readings = state.new_empty(len(row), len(core.mixer.D))
            arrays = (tensor.numpy() for tensor in (state, kept, summed, readings))
            _recur(row, place, *self._tables, *arrays)
            summed[:, buffer].index_add_(0, torch.from_numpy(row), self._after[place])
            mixed = core.mixer.gated(readings, self._x[place], self._gate[place])
            yield row, place, core.norm_f(self._embedded[place] + mixed)


@njit(cache=True, nogil=True, fastmath={"contract"})
def _recur(
    row: Integers,
    place: Integers,
    dt: NDArray[Any],
    written: NDArray[Any],
    write: NDArray[Any],
    read: NDArray[Any],
    rates: NDArray[Any],
    state: NDArray[Any],
    kept: NDArray[Any],
    summed: NDArray[Any],
    readings: NDArray[Any],
) -> None:
    """It works in double precision, on each row's state as `[d_state, channels]`."""
    size, channels = rates.shape
    start, step = state.shape[1] - rates.size, 0
    ssm, sums, decay = np.empty((size, channels)), np.empty((size, channels)), np.empty(channels)
    elapsed, reading = np.empty(channels), np.empty(channels)
    while step < len(row):
        own = row[step]
        for channel in range(channels):
            elapsed[channel] = 0
            for n in range(size):
                ssm[n, channel], sums[n, channel] = state[own, start + channel * size + n], 0
        while step < len(row) and row[step] == own:
            at = place[step]
            for channel in range(channels):
                elapsed[channel] += dt[at, channel]
                reading[channel] = 0
            for n in range(size):
                weight, share = np.float64(write[at, n]), np.float64(read[at, n])
                for channel in range(channels):
                    decay[channel] = _exp(np.float64(dt[at, channel]) * rates[n, channel])
                for channel in range(channels):
                    new = decay[channel] * ssm[n, channel] + weight * written[at, channel]
                    ssm[n, channel] = new
                    sums[n, channel] += new
                    reading[channel] += share * new
            for channel in range(channels):
                readings[step, channel] = reading[channel]
            step += 1
        for n in range(size):
            for channel in range(channels):
                decay[channel] = _exp(elapsed[channel] * rates[n, channel])
            for channel in range(channels):
                value = start + channel * size + n
                state[own, value] = ssm[n, channel]
                summed[own, value] += sums[n, channel]
                kept[own, value] *= decay[channel]


@njit(forceinline=True, fastmath={"contract"})
def _exp(x: float) -> float:
    """For x <= 0, in a form that vectorises. Below -80 it gives exp(-80)."""
    x = x if x > -80 else -80.0
    whole = np.rint(x * (1 / np.log(2)))
    rest, series = x - whole * np.log(2), 1.0
    for power in range(12, 0, -1):
        series = 1 + series * (rest * (1 / power))
    return series * np.int64(np.int64(whole + 1023) << 52).view(np.float64)
