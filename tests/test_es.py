import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rayexp
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Loop
from rayexp.envs.levels import pick_levels
from rayexp.loading import train_config
from rayexp.policies import RunPolicy, make_env
from rayexp.training import es_actors
from rayexp.training.es import Noise, advantages, centered_ranks
from rayexp.training.fitness import Scorer
from tests.support import SMALL

NAN = float("nan")


@pytest.mark.parametrize(
    ("fitness", "ranks"),
    [
        ([0, 0, 0, 1], [-1 / 6, -1 / 6, -1 / 6, 1 / 2]),
        ([5, 5, 5, 5], [0, 0, 0, 0]),
        ([1, NAN, 3, 2], [-1 / 6, -1 / 2, 1 / 2, 1 / 6]),
    ],
)
def test_ranks(fitness, ranks):
    assert centered_ranks(np.array(fitness)) == pytest.approx(ranks)


def test_all_nan_stops():
    with pytest.raises(FloatingPointError, match="NaN"):
        centered_ranks(advantages(np.full((2, 2), NAN)).ravel())


def test_a_nan_member_loses_to_its_mirror():
    ranks = centered_ranks(advantages(np.array([[NAN, -9], [1, 2]])).ravel())
    assert ranks.argsort().tolist() == [0, 2, 3, 1]


@given(st.lists(st.integers(-5, 5), min_size=2))
def test_ranks_are_centred_and_ignore_scale(values):
    ranks = centered_ranks(np.array(values, float))
    assert ranks.sum() == pytest.approx(0, abs=1e-9)
    assert np.array_equal(ranks, centered_ranks(np.exp(values)))


def test_the_gradient_of_a_slope_points_up_it():
    noise, slope, mean = Noise(20, 0), torch.linspace(-1, 2, 20), torch.ones(20)
    seeds = noise.seeds(0, 1000)
    members = noise.members(mean, 0.1, seeds)
    torch.testing.assert_close(members[0] + members[1], 2 * mean)
    gradient = noise.gradient(0.1, seeds, (members @ slope).double().view(-1, 2).numpy())
    assert torch.cosine_similarity(gradient, slope, 0) > 0.97
    assert not noise.gradient(0.1, seeds, np.ones((1000, 2))).any()


def test_rounding_to_8_bits_keeps_the_gradients_direction():
    policy, gradients = rayexp.load_policy("maze-es-gru"), []
    for fixed_point in False, True:
        scorer = Scorer(train_config("maze-es-gru", {"es.fixed_point": fixed_point}))
        seeds = scorer.noise.seeds(0, 64)
        fitness, _ = scorer.score(scorer.tying.read(policy).numpy(), 0.05, 0, 0, seeds)
        gradients.append(scorer.noise.gradient(0.05, seeds, fitness))
    assert torch.cosine_similarity(*gradients, 0) > 0.5


def test_left_to_itself_it_hires_workers_only_for_long_runs(monkeypatch):
    hired = []
    monkeypatch.setattr(es_actors, "has_cluster", lambda: False)
    monkeypatch.setattr(es_actors.ESTrainer, "_hire", lambda trainer: hired.append(1))
    for stop in {"iterations": 1}, {"iterations": None, "minutes": 0.1}, {"iterations": 10**9}:
        assert not hired
        config = train_config("maze-es-gru", SMALL["es"] | {"stop": stop})
        es_actors.ESTrainer(RunPolicy(config), 0, {}).iterate()
    assert hired


def test_algorithm_1_scores_the_last_solved_episode():
    paper = {"es.fitness": "last_episode", "es.episodes": None, "es.patience": None}
    config = train_config(
        "maze-es-gru", SMALL["es"] | paper | {"es.fixed_point": False, "es.trials": 20}
    )
    scorer, policy = Scorer(config), RunPolicy(config)
    mean, seeds = scorer.tying.read(policy), scorer.noise.seeds(0, 8)
    fitness, steps = scorer.score(mean.numpy(), 0.5, 0, 0, seeds)
    assert steps == 16 * 20 * 40
    assert len(np.unique(fitness)) > 3

    levels = pick_levels("train", 8 * 20, config.seed, 0).reshape(8, 20)
    for index, member in enumerate(scorer.noise.members(mean, 0.5, seeds)):
        policy.load_state_dict(scorer.tying.weights(member))
        loop = Loop(Agent(policy), make_env(config.env), levels[index // 2], forget_failures=True)
        clock, last = np.zeros(20), np.full(20, 30.0)
        for _ in range(40):
            step, clock = loop.step(), clock + 1
            last[step.solved] = clock[step.solved]
            clock[step.ended] = 0
        assert fitness.flat[index] == pytest.approx(-last.mean())
