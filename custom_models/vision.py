"""Convolutional encoders, for observations that begin with a frame's bytes."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import layer_norm

from rayexp.custom_models.kernels.convolve import (
    PIXEL_OFFSET,
    PIXEL_SCALE,
    Convolve,
    activations,
    layers_of,
)

Vision = Literal["small", "impala"]

SIDE = 64
FRAME = SIDE, SIDE, 3
FRAME_SIZE = SIDE * SIDE * 3


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.branch = nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.branch(values)


def _impala(size: int) -> list[nn.Module]:
    """Espeholt et al. (2018), as Procgen's baselines use it."""
    layers: list[nn.Module] = []
    for before, channels in (3, 16), (16, 32), (32, 32):
        layers += [nn.Conv2d(before, channels, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [_Residual(channels), _Residual(channels)]
    return [*layers, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 8 * 8, size), nn.ReLU()]


def _small(size: int) -> list[nn.Module]:
    """The last convolution covers all that is left of the frame."""
    layers: list[nn.Module] = []
    for shape in (3, 32, 4, 4), (32, 32, 2, 2), (32, 64, 4, 2), (64, size, 3, 1):
        convolution = nn.Conv2d(*shape)
        nn.init.kaiming_uniform_(convolution.weight, nonlinearity="relu")
        layers += [convolution, nn.ReLU()]
    return [*layers, nn.Flatten()]


class FrameEncoder(nn.Module):
    """Turns a frame into `size` standardised features. The values after the frame pass through."""

    def __init__(self, vision: Vision, size: int) -> None:
        super().__init__()
        self.vision, self.size = vision, size
        self.layers = nn.Sequential(*(_small if vision == "small" else _impala)(size))

    @property
    def strides(self) -> list[int] | None:
        """Each layer's, if the compiled kernel applies."""
        weights = self.parameters()
        if self.vision == "small" and all(w.is_cpu and w.dtype == torch.float32 for w in weights):
            return [layer.stride[0] for layer in self.layers if isinstance(layer, nn.Conv2d)]
        return None

    def forward(self, observations: Tensor) -> Tensor:
        rows = observations.reshape(-1, observations.shape[-1])
        if not rows.requires_grad and (strides := self.strides):
            frames = rows if rows.dtype == torch.uint8 else rows[:, :FRAME_SIZE].byte()
            features = Convolve.apply(frames, SIDE, strides, *self.parameters())
        else:
            pictures = rows[:, :FRAME_SIZE].unflatten(1, FRAME).permute(0, 3, 1, 2)
            pictures = pictures.to(next(self.parameters()).dtype)
            features = self.layers(pictures * PIXEL_SCALE + PIXEL_OFFSET)
        return _finished(features, rows).unflatten(0, observations.shape[:-1])


def _finished(features: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([layer_norm(features, features.shape[1:]), rows[:, FRAME_SIZE:]], 1)


class Sight:
    """An encoder on NumPy arrays, frozen at its own weights or at others."""

    def __init__(self, encoder: FrameEncoder, weights: Mapping[str, Tensor] | None = None) -> None:
        self.size, self._weights = encoder.size, dict(weights or encoder.state_dict())
        strides = encoder.strides
        self._layers = strides and layers_of(SIDE, strides, list(self._weights.values()))
        # A copy, since `functional_call` swaps a module's weights while other threads use it.
        self._encoder = encoder if strides else deepcopy(encoder)

    def __call__(self, observations: NDArray[Any]) -> NDArray[np.float32]:
        rows = torch.from_numpy(observations)
        if self._layers:
            frames = observations
            if frames.dtype != np.uint8:
                frames = frames[:, :FRAME_SIZE].astype(np.uint8)
            features = torch.from_numpy(activations(self._layers, frames)[-1])
            return _finished(features, rows).numpy()
        rows = rows.to(next(iter(self._weights.values())).device)
        return functional_call(self._encoder, self._weights, rows).float().numpy(force=True)
