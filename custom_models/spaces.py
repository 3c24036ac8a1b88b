"""Gymnasium's observations and actions, as the flat rows that trials and policies exchange."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, utils
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from rayexp.custom_models.vision import FRAME_SIZE, SIDE
from rayexp.errors import InputError

MAX_VALUES = 2**18
_SMALLEST_PICTURE = 16  # smaller arrays of bytes, such as MiniGrid's, hold symbols
_NUMERIC = Box, Discrete, MultiDiscrete, MultiBinary

Path = tuple[Any, ...]


class Spaces:
    """A row has each numeric part of an observation in turn, with discrete ones one-hot.

    With `framed`, a picture goes first, resized for the frame encoder. A continuous action runs
    from -1 to 1 between its bounds.
    """

    def __init__(self, observations: Space[Any], actions: Space[Any], framed: bool = False) -> None:
        self.observations, self.actions = observations, actions
        self._parts = dict(_parts(observations))
        pictures = [path for path, part in self._parts.items() if framed and _is_picture(part)]
        self.framed, self._picture = bool(pictures), pictures[0] if pictures else ()
        if self.framed:
            del self._parts[self._picture]
        self._sizes = [utils.flatdim(part) for part in self._parts.values()]
        self.size = sum(self._sizes) + FRAME_SIZE * self.framed
        if not 0 < self.size <= MAX_VALUES:
            raise InputError(
                f"An observation must have 1 to {MAX_VALUES:,} numbers, and this has {self.size:,}."
            )
        self.continuous = isinstance(actions, Box)
        if isinstance(actions, Discrete):
            self.action_count = int(actions.n)
        elif isinstance(actions, Box) and actions.is_bounded():
            self.action_count = actions.low.size
            self.middle = (actions.high + actions.low).ravel() / 2
            self.reach = (actions.high - actions.low).ravel() / 2
        else:
            raise InputError(
                f"Actions must be Discrete, or a Box with bounds, not {actions}. Wrap the "
                "environment so that they are."
            )

    @property
    def real(self) -> NDArray[np.bool_]:
        """Which values of a row are real numbers, as opposed to symbols and pixels."""
        kinds = [isinstance(p, Box) and p.dtype.kind == "f" for p in self._parts.values()]  # type: ignore[union-attr]
        return np.repeat([False, *kinds], [FRAME_SIZE * self.framed, *self._sizes])

    def flat(self, observation: Any) -> NDArray[np.float32]:
        pieces = [_frame(reduce(getitem, self._picture, observation))] if self.framed else []
        for path, part in self._parts.items():
            pieces.append(utils.flatten(part, reduce(getitem, path, observation)))  # type: ignore[arg-type]
        return np.concatenate(pieces, dtype=np.float32)

    def nested(self, rows: Tensor) -> Any:
        """A batch of rows in the observations' own form. Discrete parts are integers again."""
        pieces = dict(zip(self._parts, rows.split(self._sizes, 1), strict=True))

        def build(space: Space[Any], path: Path) -> Any:
            if isinstance(space, Dict):
                return {key: build(inner, (*path, key)) for key, inner in space.items()}
            if isinstance(space, Tuple):
                return tuple(build(inner, (*path, k)) for k, inner in enumerate(space))
            return _unflattened(space, pieces[path]) if path in pieces else None

        return build(self.observations, ())

    def standard(self, action: Any) -> Any:
        """The inverse of `native`, for one action."""
        if self.continuous:
            return ((np.ravel(action) - self.middle) / self.reach).clip(-1, 1)
        return int(action - self.actions.start)  # type: ignore[attr-defined]

    def native(self, actions: Any) -> list[Any]:
        """Each of a batch of actions as the environment takes it."""
        if isinstance(space := self.actions, Box):
            values = (self.middle + self.reach * actions).reshape(-1, *space.shape)
            return list(values.clip(space.low, space.high).astype(space.dtype))
        return np.add(actions, space.start).tolist()  # type: ignore[attr-defined]


def _parts(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    """Text and other parts that aren't numbers are left out."""
    if isinstance(space, Dict | Tuple):
        for key, inner in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from _parts(inner, (*path, key))
    elif isinstance(space, _NUMERIC):
        yield path, space


def _unflattened(space: Space[Any], values: Tensor) -> Tensor:
    if isinstance(space, Discrete):
        return values.argmax(1) + int(space.start)
    if isinstance(space, MultiDiscrete):
        chosen = [part.argmax(1) for part in values.split(space.nvec.ravel().tolist(), 1)]
        values = torch.stack(chosen, 1) + torch.tensor(space.start.ravel(), device=values.device)
    return values.reshape(len(values), *(space.shape or ()))


def _is_picture(space: Space[Any]) -> bool:
    shape = space.shape or ()
    return (
        space.dtype == np.uint8 and 2 <= len(shape) <= 3 and sorted(shape)[-2] >= _SMALLEST_PICTURE
    )


def _frame(picture: Any) -> NDArray[np.uint8]:
    """The shortest axis is the channels'. The last three are used, or one three times."""
    pixels = np.atleast_3d(picture)
    pixels = np.moveaxis(pixels, int(np.argmin(pixels.shape)), -1)
    pixels = pixels[..., np.arange(-3, 0) % pixels.shape[-1]]
    return np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BOX)).ravel()
