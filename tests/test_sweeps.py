import json
import runpy
from pathlib import Path
from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

import rayexp
from rayexp.runs import Run
from rayexp.sweeps import turn
from rayexp.sweeps.config import sweep_config
from rayexp.tuning.domains import as_text, as_tune, draw
from rayexp.tuning.on_optuna import Proposer
from rayexp.tuning.sweep import Point, Sweep
from tests.processes import command
from tests.support import (
    EXAMPLES,
    SMALL,
    SMALL_ANALYSES,
    SMALL_NETWORK,
    arguments,
    same_weights,
    tracked_runs,
)

QUICK = SMALL["es"] | {"stop.iterations": 3}


@pytest.mark.parametrize(
    "domain",
    [
        tune.uniform(-1, 2.5),
        tune.quniform(0, 1, 0.25),
        tune.loguniform(5e-4, 1),
        tune.qloguniform(1, 100, 0.5),
        tune.randn(1, 2),
        tune.qrandn(1, 2, 0.5),
        tune.randint(1, 9),
        tune.qrandint(8, 64, 4),
        tune.lograndint(1, 99),
        tune.qlograndint(4, 64, 4),
        tune.choice(["a, b", None, True, 1.5]),
        tune.grid_search([1, 2]),
    ],
)
def test_a_search_space_draws_the_same_after_being_written_down(domain):
    again = as_tune("x", as_text("x", domain))
    assert draw({"x": again}, {}, 20, 0) == draw({"x": domain}, {}, 20, 0)


def test_a_file_may_spell_its_space_in_several_ways():
    spellings = [
        "es.sigma: loguniform(5e-3, 0.1)\nmodel.core: choice(gru, rnn)",
        "es: {sigma: 'tune.LogUniform(0.005,.1)'}\nmodel.core: tune.choice(['gru', 'rnn'])",
        "space:\n  es.sigma: {loguniform: [5E-3, 0.1]}\n  model:\n    core: {choice: [gru, rnn]}",
        "es.sigma: {loguniform: [0.005, 0.1]}\nmodel.core:\n  choice:\n  - gru\n  - rnn",
    ]
    for text in spellings:
        Path("s.yaml").write_text(f"Preset: maze-es-gru\n{text}", "utf-8-sig", newline="\r\n")
        assert sweep_config("s.yaml", {}).space == {
            "es.sigma": "loguniform(0.005, 0.1)",
            "model.core": 'choice("gru", "rnn")',
        }


def play(sweep, score):
    while taken := sweep.take():
        sweep.score(taken, score(sweep.points[taken.point].values, taken))
    return sweep


def test_asha_by_hand():
    # 4 is below the top third of 5 and 4; 6 leads; 1 trails; 5.5 is above the cut of 5.33.
    points = [Point({"x": x}) for x in (5, 4, 6, 1, 5.5)]
    sweep = play(Sweep(points, 5, 2, 2, 1), lambda values, at: values["x"] + at.repeat - 0.5)
    assert [point.status[0] for point in points] == list("fsfsf")
    assert sweep.ranking() == [2, 4, 0, 1, 3]


@given(st.randoms(), st.integers(1, 3), st.integers(1, 4), st.sampled_from([1, -1]))
def test_a_sweep_ends_in_any_order_and_its_best_point_finishes(random, repeats, workers, sign):
    values = random.sample(range(100), 8)
    sweep, out = Sweep([Point({"x": x}) for x in values], 8, repeats, 3, sign), []
    while sweep.ended < 8:
        while len(out) < workers and (taken := sweep.take()):
            out.append(taken)
        done = out.pop(random.randrange(len(out)))
        sweep.pause(done) if random.random() > 0.9 else sweep.score(done, values[done.point])
    best = sweep.points[sweep.ranking()[0]]
    assert (best.status, sign * best.mean()) == ("finished", max(sign * x for x in values))


@pytest.mark.parametrize("sign", [1, -1])
def test_optuna_closes_in_on_a_peak(sign):
    proposer = Proposer({"x": tune.uniform(0, 100)}, sign, 0)
    sweep = Sweep([], 40, 1, 1, sign, lambda points: Point(proposer(points)))
    play(sweep, lambda values, _: -sign * abs(values["x"] - 80))
    misses = [abs(point.values["x"] - 80) for point in sweep.points]
    assert fmean(misses[-15:]) < 20  # random points miss by 34


def test_tune_trials_become_their_own_mlflow_runs_and_equal_plain_training(ray_cluster):
    space = {"ppo.learning_rate": tune.grid_search([1e-3, 2e-3, 3e-3, 1e6])}
    settings = SMALL["ppo"] | {"stop.iterations": 12, "model.core": "mamba"}
    found = rayexp.sweep("maze-ppo-gru", space, overrides=settings, workers=2, out="sweep")
    assert list(found.table.status) == ["finished"] * 3 + ["failed"]
    assert "no longer finite" in found.table.error[3]
    assert found.best_score == found.best.curve[-1]["validation.final_spl"]
    plain = rayexp.train("maze-ppo-gru", settings | found.best_settings, out="plain")
    assert same_weights(rayexp.load_policy(found.best), rayexp.load_policy(plain))

    tracked = tracked_runs()
    parent, _ = tracked.pop("sweep"), tracked.pop("plain")
    assert (parent.info.status, parent.data.tags["core"]) == ("FINISHED", "mamba")
    assert {run.data.tags["mlflow.parentRunId"] for run in tracked.values()} == {parent.info.run_id}
    assert {run.data.params["ppo.learning_rate"]: run.info.status for run in tracked.values()} == {
        **dict.fromkeys(("0.001", "0.002", "0.003"), "FINISHED"),
        "1000000.0": "FAILED",
    }


def test_a_stopped_sweep_resumes_without_repeating_work(monkeypatch):
    space = {"es.sigma": tune.loguniform(0.01, 0.2)}
    options = {"overrides": QUICK, "num_samples": 3, "seeds": 2, "workers": 0}
    options |= {"search_alg": "optuna", "metric": "solved"}
    perform, turns = turn.perform, []

    def counted(job):
        turns.append(job)
        if len(turns) == 8:
            raise KeyboardInterrupt
        return perform(job)

    monkeypatch.setattr(turn, "perform", counted)
    monkeypatch.setattr(turn, "TURN_SECONDS", 0.001)  # each checkpoint ends a turn
    monkeypatch.setattr(turn, "finish_run", lambda run: None)
    with pytest.raises(KeyboardInterrupt):
        rayexp.sweep("maze-es-gru", space, out="sweep", **options)
    assert tracked_runs()["001-0"].info.status == "KILLED"
    with pytest.raises(rayexp.InputError, match=r"es\.sigma=loguniform\(0\.01, 0\.2\), not"):
        other = {"es.sigma": tune.uniform(0.01, 0.2)}
        rayexp.sweep("maze-es-gru", other, out="sweep", resume=True, **options)
    found = rayexp.sweep("maze-es-gru", space, out="sweep", resume=True, **options)
    assert len(turns) == 6 * 3 + 1
    assert [run.info.status for run in tracked_runs().values()] == ["FINISHED"] * 7

    again = rayexp.sweep("sweep/config.yaml")
    assert again.table.drop(columns="run").equals(found.table.drop(columns="run"))
    runs = [Run.open(f"sweep/runs/{found.table.point[0]:03d}-{repeat}") for repeat in (0, 1)]
    scores = [run.curve[-1]["validation.solved"] for run in runs]
    assert [run.config.seed for run in runs] == [0, 1]
    assert found.best_score == pytest.approx(fmean(scores))
    assert found.table.standard_error[0] == pytest.approx(stdev(scores) / 2**0.5)


def test_an_analysis_on_validation_levels_can_be_the_objective():
    sizes = SMALL_ANALYSES | {"levels": 8}
    space = {
        "model.hidden_size": tune.grid_search([8, 10, 12]),
        "es.trials": tune.sample_from(lambda point: point["model.hidden_size"] // 4),
    }
    options = {"metric": "cycles.not_converged", "mode": "min", "analysis": sizes, "workers": 0}
    found = rayexp.sweep("maze-es-gru", space, overrides=QUICK, **options)
    assert dict(zip(found.table["es.trials"][:2], found.table.status, strict=False)) == {
        2: "finished",
        3: "finished",
    }
    assert "multiples of 4" in found.table.error[2]
    assert tracked_runs()["001"].info.status == "FAILED"
    policy, validation = rayexp.load_policy(found.best), sizes | {"split": "validation"}
    study = rayexp.analyze(policy, overrides=validation, only="cycles")["cycles"]
    assert found.best_score == study.not_converged == found.table.score.min()
    assert rayexp.sweep(found, resume=True) == found


def test_an_attractor_network_is_swept_from_the_shell():
    words = *arguments(SMALL_NETWORK), "physics.k_inhib=grid_search(0.1, 12)", "workers=0"
    found = json.loads(command("sweep", "ring-published", *words, "--json").stdout)
    assert len(found["table"]) == 2
    saved = Run.open(found["best"]).read("results/train.json")
    assert (
        found["best_score"]
        == saved["accuracy"]
        == tracked_runs()[Path(found["best"]).name].data.metrics["accuracy"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"es.sigam": tune.uniform(0, 1)}, "Did you mean es.sigma"),
        ({"es.sigma": "logunifrom(1, 2)"}, "Did you mean loguniform"),
        ({"es.sigma": "uniform(2, 1)"}, "lower end"),
        ({"es.sigma": "uniform(1; 2)"}, "takes numbers"),
        ({"es.sigma": [0.1, 0.2]}, "grid_search"),
        ({"model.core": tune.grid_search(["gru", "gur"])}, "gur"),
        ({"ppo.clip": tune.uniform(0.1, 0.2)}, "no effect with method=es"),
        ({"workers": tune.choice([1, 2])}, "can't be swept"),
        ({}, "Nothing is swept"),
        ({"es.sigma": "uniform(0.1, 0.2"}, "closing bracket"),
        ({"seeds": 2, "metric": "final_slp"}, "Did you mean final_spl"),
        ({"seeds": 2, "metric": "probe.trained.vlaid"}, "Did you mean probe.trained.valid"),
        ({"seeds": 2, "metric": "evaluation.solved"}, "never on test levels"),
        ({"seed": tune.grid_search([1, 2]), "search_alg": "optuna"}, "Optuna can't search seed"),
        ({"seed": tune.grid_search(range(200)), "num_samples": 200}, "limit of 10,000"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(rayexp.InputError, match=message):
        rayexp.sweep("maze-es-gru", settings)
    assert not list(Path().iterdir())


def test_the_examples_run(ray_cluster, capsys):
    found = runpy.run_path(str(EXAMPLES / "sweep.py"))["found"]
    assert "Levels with a solving cycle" in capsys.readouterr().out
    for row in found.table.itertuples():
        assert Run.open(row.run).iterations == round(45 * row.trained)
    assert set(found.table.status) == {"finished", "stopped"}
    cores = rayexp.sweep(EXAMPLES / "sweep.yaml", {"stop.iterations": 1, "seeds": 1}, workers=0)
    assert sorted(cores.table["model.core"]) == ["gru", "lstm"]
