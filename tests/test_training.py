import pytest
import torch

import rayexp
from rayexp.policies import RunPolicy
from rayexp.study_config import ANALYSES
from tests.support import SMALL, SMALL_ANALYSES, same_weights

pytestmark = pytest.mark.usefixtures("ray_cluster")


def train(method, iterations, out=None, resume=False, **overrides):
    settings = SMALL[method] | {"stop.iterations": iterations} | overrides
    return rayexp.train(f"maze-{method}-gru", settings, out=out, resume=resume)


def scores(run):
    return {k: v for k, v in run.curve[-1].items() if k == "steps" or k.startswith("validation")}


@pytest.mark.parametrize("method", ["es", "ppo"])
def test_neither_workers_nor_resuming_change_the_result(method):
    unbroken = train(method, 5, workers=0)
    train(method, 3, "broken", workers=3)
    resumed = train(method, 5, "broken", resume=True, workers=1)
    assert same_weights(rayexp.load_policy(unbroken), rayexp.load_policy(resumed))
    assert scores(unbroken) == scores(resumed)
    assert not same_weights(
        rayexp.load_policy(unbroken), rayexp.load_policy(train(method, 5, workers=0, seed=1))
    )


@pytest.mark.parametrize("method", ["es", "ppo"])
@pytest.mark.parametrize("core", ["rnn", "lstm", "mamba"])
def test_every_core_trains_and_is_analysed(method, core):
    policy = rayexp.load_policy(train(method, 2, workers=0, **{"model.core": core}))
    for before, after in zip(
        RunPolicy(policy.config).parameters(), policy.parameters(), strict=True
    ):
        assert after.isfinite().all()
        assert not torch.equal(before, after)
    # On a small, open maze, even an agent that walks straight has some cycles that solve.
    settings = SMALL_ANALYSES | {"levels": 24, "env.size": 3, "env.timeout": 8}
    settings |= {"cycles.max_period": 16, "stability.levels": 12, "probe.levels": 1}
    only = ANALYSES[:4] if method == "es" else "cycles"
    found = rayexp.analyze(policy, overrides=settings, only=only)
    study = found["cycles"]
    assert study.fixed_point + study.cycle + study.not_converged == pytest.approx(1)
    if method == "es":
        assert found["stability"].stable == 1
        assert found["probe"].trained.valid > 0.9
        assert found["probe"].unique_by_construction == (core == "mamba")
        assert found["perturbation"].hidden.returned > 0.5


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("maze-es-gru", {"stop.iterations": 150, "es.trial_steps": 80, "es.population": 128}),
        ("demo", {"stop.iterations": 200, "ppo.anneal_iterations": 200, "ppo.trial_steps": 80}),
    ],
)
def test_it_learns_to_use_its_memory(preset, overrides):
    # A policy with no memory repeats its first path, so its two scores can't differ.
    run = rayexp.train(preset, {"env.size": 5, "workers": 0} | overrides)
    scores = rayexp.evaluate(run)
    assert scores.solved > 0.85
    assert scores.final_spl > scores.first_spl + 0.1


def test_the_time_limit_stops_training():
    run = train("es", 10**6, workers=0, **{"stop.minutes": 0.01})
    assert 0 < run.iterations < 10**6
    assert run.curve[-1]["seconds"] >= 0.6


def test_more_workers_than_a_cluster_has_cpus_are_refused():
    with pytest.raises(rayexp.InputError, match="workers=4000"):
        train("ppo", 1, workers=4000, **{"ppo.trials": 4002})
