"""Runs experiments side by side in this process: their kernels release the GIL."""

from collections.abc import Callable, Iterable, Iterator

from joblib import Parallel, cpu_count, delayed

from rayexp.custom_models.attractor.simulation import compile_kernels


def side_by_side[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], workers: int | None
) -> Iterator[Result]:
    """The results come as they finish."""
    compile_kernels()
    threads = min(cpu_count(), cpu_count() if workers is None else workers or 1)
    pool = Parallel(threads, backend="threading", return_as="generator_unordered")
    return pool(delayed(work)(item) for item in items)
