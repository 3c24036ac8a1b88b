"""A search in stages, each of which scores candidates and passes its best to the next.

It knows nothing of what it tunes. Candidates are ranked by score and then by the order in which
they were proposed, so the result doesn't depend on how the work was shared out.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Candidate = dict[str, Any]  # of values that JSON can hold
Objective = Callable[[Candidate], Mapping[str, Any]]
Batch = list[tuple[int, Candidate]]


@dataclass(frozen=True)
class Scored:
    """It has a `score`, or else the reason why it was `rejected`, or the `error` that it raised."""

    index: int
    candidate: Candidate
    score: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    rejected: str | None = None
    error: str | None = None
    seconds: float = field(default=0, compare=False)


@dataclass(frozen=True)
class Ranking:
    """A stage's candidates, best first, of which the first `keep` with a score go on."""

    scored: list[Scored]
    keep: int | None = None
    seconds: float = field(default=0, compare=False)

    @property
    def kept(self) -> list[Scored]:
        return [entry for entry in self.scored if entry.score is not None][: self.keep]


@dataclass(frozen=True)
class Stage:
    """`propose` gets the earlier stages' rankings by name, and must give the same on every call.

    `objective` returns a `score` to maximise, or a reason under `rejected`, and any other metrics.
    `forbids` gives the reason why a candidate may not even run, or None. At most `batch`
    candidates go to a worker at a time: about a second's work keeps overheads small.
    """

    name: str
    propose: Callable[[Mapping[str, Ranking]], Sequence[Candidate]]
    objective: Objective
    keep: int | None = None
    forbids: Callable[[Candidate], str | None] = lambda candidate: None
    batch: int = 64


class Journal:
    """Hears of each result, and can give it back to a search that resumes. This one keeps none."""

    def recall(self, stage: str) -> list[Scored]:
        return []

    def scored(self, stage: str, results: list[Scored], done: int, total: int) -> None:
        pass

    def ranked(self, stage: str, ranking: Ranking) -> None:
        pass


def score(objective: Objective, batch: Batch) -> list[Scored]:
    """One candidate's failure costs no other its result."""
    results = []
    for index, candidate in batch:
        began = time.perf_counter()
        try:
            metrics = dict(objective(dict(candidate)))
            rejected = metrics.pop("rejected", None)
            value = None if rejected else float(metrics["score"])
            if value is not None and not math.isfinite(value):
                value, rejected = None, f"its score is {value}"
            metrics.pop("score", None)
            seconds = time.perf_counter() - began
            results.append(Scored(index, candidate, value, metrics, rejected, seconds=seconds))
        except Exception as error:
            results.append(Scored(index, candidate, error=f"{type(error).__name__}: {error}"))
    return results


class Search:
    """Hands out batches, and takes their results in any order."""

    def __init__(self, stages: Sequence[Stage], journal: Journal | None = None) -> None:
        if len({stage.name for stage in stages}) < len(stages):
            raise ValueError("Each stage needs its own name.")
        self.stages, self._journal = stages, journal or Journal()
        self.rankings: dict[str, Ranking] = {}
        self._waiting: Batch = []
        self._scored: list[Scored] = []
        self._open()

    @property
    def finished(self) -> bool:
        return len(self.rankings) == len(self.stages)

    @property
    def stage(self) -> Stage:
        return self.stages[len(self.rankings)]

    def take(self, workers: int) -> Batch:
        """Nothing, while the stage waits for its last results. Batches shrink toward its end."""
        largest = self.stage.batch
        even = -(-self._total // workers)
        size = min(max(len(self._waiting) // (2 * workers), min(largest // 8, even), 1), largest)
        batch, self._waiting = self._waiting[:size], self._waiting[size:]
        return batch

    def give(self, results: list[Scored]) -> None:
        self._scored += results
        self._journal.scored(self.stage.name, results, len(self._scored), self._total)
        if len(self._scored) == self._total:
            self._close()

    def run_here(self) -> dict[str, Ranking]:
        while not self.finished:
            self.give(score(self.stage.objective, self.take(1)))
        return self.rankings

    def _open(self) -> None:
        if self.finished:
            return
        stage, self._began = self.stage, time.perf_counter()
        known = {entry.index: entry for entry in self._journal.recall(stage.name)}
        proposed = stage.propose(self.rankings)
        self._total = len(proposed)
        self._waiting, self._scored = [], []
        for index, candidate in enumerate(proposed):
            if reason := stage.forbids(candidate):
                self._scored.append(Scored(index, candidate, rejected=reason))
            elif index in known and known[index].candidate == candidate:
                self._scored.append(known[index])
            else:
                self._waiting.append((index, candidate))
        if not self._waiting:
            self._close()

    def _close(self) -> None:
        order = sorted(self._scored, key=lambda e: (e.score is None, -(e.score or 0), e.index))
        name = self.stage.name
        self.rankings[name] = Ranking(order, self.stage.keep, time.perf_counter() - self._began)
        self._journal.ranked(name, self.rankings[name])
        self._open()
