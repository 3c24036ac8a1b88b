"""Decides what a sweep does next: which point, which repeat, how far, and when to give up.

It knows nothing of what it tunes. Its whole state is its points, so it resumes from them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import TypeAdapter

REDUCTION = 3
ASHA_RUNGS = 1 / REDUCTION**2, 1 / REDUCTION, 1.0  # shares of a run's length


@dataclass
class Point:
    """`rungs` has, for each one that it has reached, the scores so far by repeat."""

    values: dict[str, Any]
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    rungs: list[dict[int, float | None]] = field(default_factory=lambda: [{}])
    error: str | None = None

    def mean(self, rung: int = -1) -> float | None:
        """None unless every repeat has a score."""
        scores = [score for _, score in sorted(self.rungs[rung].items()) if score is not None]
        return fmean(scores) if scores and len(scores) == len(self.rungs[rung]) else None


POINTS = TypeAdapter(list[Point])


class Turn(NamedTuple):
    point: int
    repeat: int
    rung: int


class Sweep:
    """Runs `count` points, `repeats` times each, through `rungs` stages.

    After each stage but the last, a point goes on only if it is in the best third of those that
    have been there so far (ASHA: Li et al., 2020). `sign` is 1 to maximise, and -1 to minimise.
    `propose` gives a point beyond the `points` that are known.
    """

    def __init__(
        self,
        points: list[Point],
        count: int,
        repeats: int,
        rungs: int,
        sign: int,
        propose: Callable[[Sequence[Point]], Point] | None = None,
    ) -> None:
        self.points, self.count, self.repeats, self.rungs = points, count, repeats, rungs
        self.sign, self._propose = sign, propose
        self.out: set[Turn] = set()

    @property
    def ended(self) -> int:
        return sum(point.status != "running" for point in self.points)

    def take(self) -> Turn | None:
        """Earlier points come first. None, while all that is left is `out`."""
        while True:
            for number, point in enumerate(self.points):
                for repeat in range(self.repeats if point.status == "running" else 0):
                    turn = Turn(number, repeat, len(point.rungs) - 1)
                    if repeat not in point.rungs[-1] and turn not in self.out:
                        self.out.add(turn)
                        return turn
            if not self._propose or len(self.points) == self.count:
                return None
            self.points.append(self._propose(self.points))

    def pause(self, turn: Turn) -> None:
        """It has further to go, and will be taken again."""
        self.out.remove(turn)

    def fail(self, turn: Turn, error: str) -> None:
        self.out.remove(turn)
        point = self.points[turn.point]
        point.status, point.error = "failed", point.error or error

    def score(self, turn: Turn, score: float | None) -> None:
        self.out.remove(turn)
        point = self.points[turn.point]
        point.rungs[turn.rung][turn.repeat] = score
        if point.status != "running" or len(point.rungs[turn.rung]) < self.repeats:
            return
        if turn.rung == self.rungs - 1:
            point.status = "finished"
        elif self._leads(point, turn.rung):
            point.rungs.append({})
        else:
            point.status = "stopped"

    def ranking(self) -> list[int]:
        """Best first: those that went furthest, by score."""

        def place(number: int) -> tuple[Any, ...]:
            score = (point := self.points[number]).mean()
            failed = point.status == "failed"
            return failed, -len(point.rungs), score is None, -self.sign * (score or 0)

        return sorted(range(len(self.points)), key=place)

    def _leads(self, point: Point, rung: int) -> bool:
        there = (
            p for p in self.points if rung < len(p.rungs) and len(p.rungs[rung]) == self.repeats
        )
        scores = [self.sign * mean for other in there if (mean := other.mean(rung)) is not None]
        if (own := point.mean(rung)) is None:
            return not scores
        return bool(self.sign * own >= np.quantile(scores, 1 - 1 / REDUCTION))
