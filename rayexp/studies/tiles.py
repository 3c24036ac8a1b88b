"""Splits a study's levels into tiles, and plays them on threads."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

from joblib import cpu_count

from rayexp.custom_models.agent import Agent
from rayexp.custom_models.kernels.threads import one_torch_thread
from rayexp.custom_models.loop import Integers
from rayexp.envs.levels import pick_levels
from rayexp.policies import TaskPolicy, device_here
from rayexp.study_config import StudyConfig

TILE_GAMES = 32  # an emulator can take 2 MB
_TILE_GYM = 128
_TILE_MAZES = 1024  # Python takes each step of a tile, until its slowest trial has ended


def each_tile[Result](
    policy: TaskPolicy,
    config: StudyConfig,
    play: Callable[[Agent, Integers], Result],
    count: int | None = None,
) -> Iterator[Result]:
    """`play(agent, levels)` for each tile of the first `count` levels, or of `config.levels`.

    The tiles come in order, and don't depend on `workers`.
    """
    levels = pick_levels(config.split, count or config.levels, config.seed)
    size = min(max(2**16 // policy.core.state_size, 16), _TILE_MAZES, max(len(levels) // 2, 32))
    size = min(size, TILE_GAMES) if config.game else _TILE_GYM if config.gym else size
    placed = deepcopy(policy).to(device_here(config))
    tiles = [levels[first : first + size] for first in range(0, len(levels), size)]
    return on_threads(lambda tile: play(Agent(placed), tile), tiles, threads_for(config))


def threads_for(config: StudyConfig) -> int | None:
    """A Gymnasium environment holds Python's lock, and needn't be safe on threads."""
    return 1 if config.gym else config.workers


def on_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], workers: int | None
) -> Iterator[Result]:
    threads = ThreadPoolExecutor(cpu_count() if workers is None else workers or 1)
    try:
        with one_torch_thread():
            yield from threads.map(work, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
