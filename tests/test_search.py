import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayexp.can.config import can_config
from rayexp.errors import SearchError
from rayexp.nesting import NestedMirror
from rayexp.runs import Run
from rayexp.searching import search_into
from rayexp.tuning.megatuner import finalists, stages
from rayexp.tuning.objectives import collapse_of, composite
from rayexp.tuning.space import Axis, points
from rayexp.tuning.staged import Search, Stage, score
from tests.support import tracked_runs


def parabola(count=12, objective=None):
    """A coarse grid, and then the halves beside its best three. The peak is at 4.5."""

    def refine(earlier):
        kept = earlier["coarse"].kept
        return [{"x": entry.candidate["x"] + step} for entry in kept for step in (-0.5, 0.5)]

    objective = objective or (lambda point: {"score": -((point["x"] - 4.5) ** 2)})
    return [
        Stage("coarse", lambda _: [{"x": x} for x in range(count)], objective, keep=3, batch=1),
        Stage("fine", refine, objective, 1, lambda point: "too big" if point["x"] > 5 else None),
    ]


def search_in_folder(found, workers, tracked=25):
    config = can_config("ring", {})
    run = Run.open("run") if Path("run").exists() else Run.create("run", "search", config)
    mirror = NestedMirror(run, config, {})
    with mirror.running():
        return search_into(run, mirror, found, workers, tracked)


def test_stages_cut_to_the_best_and_break_ties_by_order():
    rankings = Search(parabola()).run_here()
    assert [entry.candidate["x"] for entry in rankings["coarse"].kept] == [4, 5, 3]
    (winner,) = rankings["fine"].kept
    assert (winner.candidate, winner.index) == ({"x": 4.5}, 1)
    assert rankings["fine"].scored[-1].rejected == "too big"


@given(st.randoms(), st.integers(1, 9))
def test_the_order_of_results_changes_nothing(random, workers):
    search, running = Search(parabola()), []
    while not search.finished:
        while len(running) < workers and (batch := search.take(workers)):
            running.append(batch)
        search.give(score(search.stage.objective, running.pop(random.randrange(len(running)))))
    assert search.rankings == Search(parabola()).run_here()


def test_a_nan_score_never_wins():
    stage = Stage("only", lambda _: [{"x": "nan"}, {"x": "-1"}], lambda p: {"score": float(p["x"])})
    assert [entry.score for entry in Search([stage]).run_here()["only"].kept] == [-1]


def test_tune_keeps_two_workers_survives_a_death_and_nests_in_mlflow(ray_cluster):
    folder = Path().resolve()

    def objective(point):
        if point["x"] == 1:
            raise ValueError("unlucky")
        (folder / f"worker-{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while len(list(folder.glob("worker-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        if point["x"] == 2.5 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        return {"score": point["x"], "pid": os.getpid()}

    rankings = search_in_folder(parabola(4, objective), workers=2)
    assert len({entry.metrics["pid"] for entry in rankings["coarse"].kept}) == 2
    assert (folder / "died").exists()
    assert [entry.score for entry in rankings["fine"].scored] == [3.5, 2.5, 2.5, 1.5, 0.5, -0.5]

    runs = tracked_runs()
    assert Counter(run.info.status for run in runs.values()) == {"FINISHED": 12, "FAILED": 1}
    for index in range(4):
        child = runs[f"coarse-{index}"].data
        assert child.params == {"x": str(index)}
        assert child.tags["mlflow.parentRunId"] == runs["coarse"].info.run_id
    assert runs["coarse-1"].data.tags["error"] == "ValueError: unlucky"
    assert runs["coarse"].data.tags["mlflow.parentRunId"] == runs["run"].info.run_id


def test_a_stopped_search_repeats_no_work():
    calls = []

    def objective(point):
        calls.append(point["x"])
        if len(calls) in (4, 8):
            raise KeyboardInterrupt
        return {"score": -abs(point["x"] - 2)}

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            search_in_folder(parabola(6, objective), workers=0)
        assert tracked_runs()["run"].info.status == "KILLED"
    resumed = search_in_folder(parabola(6, objective), workers=0)
    assert calls[:7] == [0, 1, 2, 3, 3, 4, 5]
    assert len(calls) == 12 + 2
    runs = tracked_runs()
    assert len(runs) == 1 + 2 + 12
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    assert resumed == Search(parabola(6, objective)).run_here()


def test_a_grid_gives_no_point_twice_and_a_range_stays_inside():
    random = np.random.default_rng(0)
    grid = {"a": Axis((1, 2, 3)), "b": Axis((4, 5))}
    for limit in 4, 100:
        assert len({tuple(p.values()) for p in points(grid, limit, random)}) == min(limit, 6)
    drawn = points({"a": Axis((2.0, 32.0), True), "b": Axis((5, 120), True)}, 2000, random)
    assert np.quantile([p["a"] for p in drawn], [0, 0.5, 1]) == pytest.approx([2, 8, 32], rel=0.07)
    assert {p["b"] for p in drawn} <= set(range(5, 121))


def test_the_composite_score_and_its_bars():
    assert composite(0.8, 1, 0.2) == {"score": pytest.approx(3.42)}
    assert "rejected" in composite(0.14, 1, 0.2)
    assert "rejected" in composite(0.9, 1, 0.71)
    assert collapse_of(np.array([3, 3, 1, -1, -1, -1, -1, 2])) == 0.25


def test_the_guardrail_rejects_bumps_that_die_and_constraints_reject_windows():
    axes = {
        f"search.{key}": None
        for key in ("k_inhib", "v_th", "alpha", "w_in", "w_next", "gate_steps")
    }
    sizes = {"search.window_seeds": 1, "search.window_trials": 600, "search.probe_seeds": 1}
    windows = {
        "search.eval_window": "tail, tailNoImpulse",
        "search.learn_window": "tail, tailNoImpulse",
    }
    config = can_config(
        "ring", axes | sizes | windows | {"search.w_attr": [0.5, 4.5], "test.repeats": 2}
    )
    rankings = Search(stages(config, None)).run_here()
    assert rankings["guardrail"].scored[1].rejected == "its bumps don't hold"
    assert [len(ranking.scored) for ranking in rankings.values()] == [2, 1, 4, 1]
    ((_, changes, best),) = finalists(config, rankings)
    assert (changes["physics.w_attr"], changes["transition.eval_window"]) == (4.5, "tailNoImpulse")
    assert best.score == pytest.approx(3.75)
    (probed,) = rankings["probe"].kept
    assert (probed.candidate["seed"], probed.metrics["verdict"]) == (1, "attractor")

    with pytest.raises(SearchError, match="bumps don't hold"):
        Search(stages(can_config("ring", axes | {"search.w_attr": 0.5}), None)).run_here()
