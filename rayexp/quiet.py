"""Keeps Ray's routine messages out of a command's output."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet(source: logging.Logger | logging.Handler, below: int = logging.ERROR) -> Iterator[None]:
    level = source.level
    source.setLevel(below)
    try:
        yield
    finally:
        source.setLevel(level)
