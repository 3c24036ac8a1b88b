"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

LOG_SECONDS = 10


@contextmanager
def progress(title: str, unit: str) -> Iterator[Callable[[float, float, str], None]]:
    """Yield `show(share_done, units_done, note)`. Rates are counted from its first call."""
    console = Console(stderr=True)
    columns = title, BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}")
    first: tuple[float, float, float] | None = None
    logged = time.monotonic()

    def show(share: float, units: float, note: str) -> None:
        nonlocal first, logged
        now = time.monotonic()
        first = first or (now, share, units)
        if (elapsed := now - first[0]) > 0 and share > first[1]:
            left = timedelta(seconds=round(elapsed * max(1 - share, 0) / (share - first[1])))
            rate = (units - first[2]) / elapsed
            note = f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s, {left} left  {note}"
        bar.update(task, completed=share, description=note)
        if not console.is_terminal and (now - logged >= LOG_SECONDS or share >= 1):
            console.out(f"{title} {min(share, 1):4.0%}  {note}", highlight=False)
            logged = now

    with Progress(
        *columns, console=console, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting", total=1)
        yield show
