"""One level of one Procgen game, through the library's C interface."""

import ctypes
import os
import struct
import weakref
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.vision import FRAME_SIZE
from rayexp.envs.procgen_setup import library

ACTIONS = 15
_MODES = {"easy": 0, "hard": 1}
_BYTES, _INT32 = 1, 2  # the library's codes for types
_STATE_LIMIT, _ENTITY_BYTES = 2**20, 124


class _Option(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char * 128), ("type", ctypes.c_int)),
        *(("count", ctypes.c_int), ("data", ctypes.c_char_p)),
    )


class _Options(ctypes.Structure):
    _fields_ = ("items", ctypes.POINTER(_Option)), ("count", ctypes.c_int)


class _Port(ctypes.Structure):
    """What a game reads and writes, besides its frame."""

    _fields_ = (
        *((name, ctypes.c_int32) for name in ("action", "previous_level", "level")),
        *(("reward", ctypes.c_float), ("ended", ctypes.c_bool), ("solved", ctypes.c_bool)),
    )


@cache
def _functions() -> ctypes.CDLL:
    games, pointer, number = library()[0], ctypes.c_void_p, ctypes.c_int
    for name, result, arguments in (
        ("libenv_make", pointer, (number, _Options)),
        ("libenv_set_buffers", None, (pointer, pointer)),
        ("libenv_act", None, (pointer,)),
        ("libenv_close", None, (pointer,)),
        ("get_state", number, (pointer, number, pointer, number)),
        ("set_state", None, (pointer, number, pointer, number)),
    ):
        function = getattr(games, name)
        function.restype, function.argtypes = result, arguments
    return games


class Emulator:
    """It draws into `frame`, which is rows of RGB pixels, flat.

    `game` must be one of Procgen's: the library aborts the process on any other name.
    """

    def __init__(
        self, game: str, mode: str, level: int, frame: NDArray[np.uint8] | None = None
    ) -> None:
        self._games, self._port = _functions(), _Port()
        self.frame = np.empty(FRAME_SIZE, np.uint8) if frame is None else frame
        settings: dict[str, Any] = {
            "env_name": game.encode(),
            "resource_root": os.fsencode(library()[1]) + b"/",
            "distribution_mode": _MODES[mode],
            "start_level": level,
            "num_levels": 1,
            "num_actions": ACTIONS,
            "num_threads": 0,
            "center_agent": b"\1",
            "use_backgrounds": b"\1",
        }
        options = [
            _Option(name.encode(), _BYTES, len(value), value)
            if isinstance(value, bytes)
            else _Option(name.encode(), _INT32, 1, struct.pack("i", value))
            for name, value in settings.items()
        ]
        listed = _Options((_Option * len(options))(*options), len(options))
        self._handle = self._games.libenv_make(1, listed)
        # At exit another thread may still be playing it.
        weakref.finalize(self, self._games.libenv_close, self._handle).atexit = False

        def at(name: str) -> int:
            return ctypes.addressof(self._port) + getattr(_Port, name).offset

        frames, actions = _pointers(self.frame.ctypes.data), _pointers(at("action"))
        notes = _pointers(at("previous_level"), at("solved"), at("level"))
        first, *others = map(ctypes.addressof, (frames, notes, actions))
        buffers = _pointers(first, at("reward"), at("ended"), *others)
        self._games.libenv_set_buffers(self._handle, buffers)
        self._start = self._state()

    def act(self, action: int) -> tuple[float, bool, bool]:
        """The reward, and whether the episode ended, and was solved. Then call `restart`."""
        port = self._port
        port.action = action
        self._games.libenv_act(self._handle)
        return port.reward, port.ended, port.ended and port.solved

    def restart(self) -> None:
        """From the saved start, since a game's own restart keeps traces of the last episode."""
        self._games.set_state(self._handle, 0, self._start, len(self._start))

    def position(self) -> tuple[int, int]:
        """The player's tile, as a row and a column. Rows are minus the height."""
        state = self._state()
        x, y = struct.unpack_from("<2f", state, _entities(state) + 4)
        return -int(y // 1), int(x // 1)

    def world_size(self) -> int:
        """The world's longer side, in tiles."""
        state = self._start
        at = _entities(state)
        at += 4 + struct.unpack_from("<i", state, at)[0] * _ENTITY_BYTES
        return max(struct.unpack_from("<2i", state, _after_text(state, at + 20 * 4)))

    def _state(self) -> bytes:
        buffer = np.empty(_STATE_LIMIT, np.uint8)
        size = self._games.get_state(self._handle, 0, buffer.ctypes.data, _STATE_LIMIT)
        return buffer[:size].tobytes()


def _pointers(*addresses: int) -> Any:
    return (ctypes.c_void_p * len(addresses))(*addresses)


def _entities(state: bytes) -> int:
    """Where a state has its count of entities, of which the player is the first."""
    at = _after_text(state, 4) + 17 * 4  # the game's name, and its options
    for _ in range(2):
        at = _after_text(state, at + 4)  # a random generator
    return at + 16 * 4


def _after_text(state: bytes, at: int) -> int:
    return at + 4 + struct.unpack_from("<i", state, at)[0]
