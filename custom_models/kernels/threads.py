"""Runs kernels, which release the GIL, on every core, or on `NUMBA_NUM_THREADS` of them."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from numba import config

THREADS: int = config.NUMBA_NUM_THREADS


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, since threads don't survive a fork."""
    return ThreadPoolExecutor(THREADS)


def parallel_map(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """`map`, with the calling thread doing its share."""
    calls = list(zip(*arguments, strict=True))
    size = -(-len(calls) // THREADS)

    def share(first: int) -> list[Any]:
        return [function(*call) for call in calls[first : first + size]]

    others = [_pool(os.getpid()).submit(share, first) for first in range(size, len(calls), size)]
    return share(0) + [result for other in others for result in other.result()]


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Torch's idle threads spin, which takes cores from the kernels' threads and from workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
