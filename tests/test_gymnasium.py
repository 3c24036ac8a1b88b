"""Training and analysing on Gymnasium environments, with our cores and with the user's."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.core.columns import Columns

import rayexp
from rayexp.custom_models.rllib_module import PolicyModule
from rayexp.custom_models.spaces import Spaces
from rayexp.envs.gymnasium_trials import GymnasiumTrials
from rayexp.envs.seats import Memo
from rayexp.loading import train_config
from rayexp.policies import RunPolicy
from rayexp.study_config import ACYCLIC, ANALYSES
from rayexp.training.rollouts import collect
from tests import tasks
from tests.support import EXAMPLES, SMALL_ANALYSES, same_weights, tracked_runs

SMALL = {"model.hidden_size": 8, "scoring.levels": 8, "scoring.validation_levels": 2}
BY_METHOD = {
    "ppo": {"ppo.trials": 4, "ppo.trial_steps": 16, "ppo.sequence_length": 4, "ppo.epochs": 2},
    "es": {"es.population": 8, "es.trial_steps": 12},
}
CORRIDOR = {"env.id": "tests.tasks:Corridor", "env.timeout": 8}


def train(method, settings, iterations=2, **options):
    settings = SMALL | BY_METHOD[method] | {"stop.iterations": iterations, "workers": 0} | settings
    return rayexp.train(f"cartpole-{method}-gru", settings, **options)


@given(st.integers(0, 2**30), st.sampled_from(["CartPole-v1", "Pendulum-v1"]))
def test_remembered_and_restored_trials_equal_plain_ones(seed, name):
    random, levels = np.random.default_rng(seed), np.array([seed, seed, 1])
    plain, remembered = (GymnasiumTrials(name, 9, memo=memo) for memo in (None, Memo()))
    plain.start(levels)
    remembered.start(levels)
    for actions in plain.random_actions(random, 25, 3):
        active, before = random.random(3) < 0.8, remembered.snapshot()
        remembered.step(plain.random_actions(random, 3), active)
        remembered.restore(before)
        assert np.array_equal(plain.step(actions, active), remembered.step(actions, active))
        assert np.array_equal(plain.observation, remembered.observation)


@pytest.mark.parametrize(
    ("solved", "expected"),
    [
        ("any", [True, True]),
        ("terminated", [False, True]),
        ("truncated", [True, False]),
        ("rewarded", [False, True]),
        ("success", [False, True]),
    ],
)
def test_a_level_restarts_and_tells_how_it_ended(solved, expected):
    env = GymnasiumTrials("tests.tasks:Corridor", 6, solved=solved, position="place")
    env.start(np.array([3, 3]))
    first, endings, active = env.observation.copy(), np.zeros(2, bool), np.ones(2, bool)
    while active.any():
        outcome = env.step(np.array([0, 1]), active)
        if outcome.ended[1]:
            assert env.last_position()[1].tolist() == [0, first[1, 1]]
        endings, active = endings | outcome.solved, active & ~outcome.ended
    assert endings.tolist() == expected
    assert env.tally.steps.tolist() == [6, first[1, 1]]
    told = [[1, 0, 0, 1], [0, 1, np.arcsinh(1), 1]]
    assert env.observation == pytest.approx(np.hstack([first[:, :2], told]))


def test_a_nested_observation_survives_flattening():
    env = tasks.Mixed()
    seen, spaces = env.reset(seed=0)[0], Spaces(env.observation_space, env.action_space)
    back = spaces.nested(torch.from_numpy(spaces.flat(seen))[None])
    assert back["mission"] is None
    for ours, theirs in zip(
        [back["picture"], *back["rest"]], [seen["picture"], *seen["rest"]], strict=True
    ):
        assert np.array_equal(ours[0], theirs)


@pytest.mark.parametrize(("memory", "episodes"), [("kept", 3), ("cleared", 1)])
def test_memory_is_cleared_only_when_it_should_be(memory, episodes):
    settings = {"env.id": tasks.FourSteps, "env.memory": memory, "model.core": tasks.Counter}
    settings |= {"ppo.episodes": 3, "ppo.trial_steps": 24, "ppo.sequence_length": 2}
    policy = RunPolicy(train_config("cartpole-ppo-gru", settings))
    states = collect(policy, 0, 0, 1).states.ravel()
    assert states.tolist() == (0.5 + np.arange(0, 24, 2) % (4 * episodes)).tolist()


@pytest.mark.parametrize("settings", [{"env.id": "Pendulum-v1"}, {"env.id": tasks.Mixed}])
def test_the_learner_sees_what_the_sampler_did(settings):
    policy = RunPolicy(train_config("cartpole-ppo-gru", SMALL | BY_METHOD["ppo"] | settings))
    policy.calibrate()
    rollout, module = collect(policy, 0, 0, 4), PolicyModule(model_config={"policy": policy})
    seen = torch.from_numpy(rollout.observations).flatten(0, 1).unflatten(0, (-1, 4))
    first = {"flat": torch.from_numpy(rollout.states).flatten(0, 1)}
    found = module.forward_train({Columns.OBS: seen, Columns.STATE_IN: first})
    logits = found[Columns.ACTION_DIST_INPUTS][..., : policy.action_count].detach().numpy()
    played = rollout.played
    assert logits.reshape(rollout.logits.shape)[played] == pytest.approx(
        rollout.logits[played], abs=1e-4
    )


@pytest.mark.usefixtures("ray_cluster")
class TestTraining:
    @pytest.mark.parametrize("method", ["es", "ppo"])
    def test_own_parts_reach_workers_and_resume(self, method):
        # Workers can't import this, as they can't a script's own classes.
        core = type("Local", (tasks.Stacked,), {"__module__": "__main__"})
        settings = {"env.id": "Pendulum-v1", "env.timeout": 6, "model.core": core}
        unbroken = rayexp.load_policy(train(method, settings, 3))
        train(method, settings | {"workers": 1}, out="broken")
        resumed = rayexp.load_policy(train(method, settings, 3, out="broken", resume=True))
        assert same_weights(unbroken, resumed)
        assert not same_weights(unbroken, RunPolicy(unbroken.config))
        assert unbroken.gain.equal(resumed.gain) and (resumed.gain != 1).all()
        assert tracked_runs()["broken"].data.tags["core"] == "__main__:Local"

    def test_ppo_balances_a_pole_without_velocities_within_50000_steps(self):
        run = rayexp.train("cartpole-ppo-gru")
        assert run.curve[-1]["steps"] <= 50_000
        assert run.result("evaluation")["result"]["mean_return"] >= 450

    @pytest.mark.parametrize("method", ["es", "ppo"])
    def test_it_learns_continuous_actions(self, method):
        more = {"ppo.reward_scale": 1, "ppo.learning_rate": 0.01} if method == "ppo" else {}
        scores = rayexp.evaluate(train(method, {"env.id": tasks.Echo} | more, 40))
        assert scores.random_return < -5 < -1.5 < scores.mean_return

    def test_every_analysis_runs_on_pictures(self):
        task = {"env.id": tasks.Mixed, "env.timeout": 8, "env.memory": "kept"}
        run = train("ppo", task | {"env.solved": "terminated", "ppo.reward_scale": 1}, 12)
        sizes = SMALL_ANALYSES | {"levels": 12, "env.position": "place", "spectrum.steps": 20}
        sizes |= {"emergence.levels": 8, "probe.levels": 2, "cycles.tolerance": 0.01}
        found = rayexp.analyze(run, overrides=sizes | {"fixed_points.starts": 4})
        assert tuple(found) == (*ANALYSES, *ACYCLIC)
        assert not any(hasattr(study, "needs") for study in found.values())
        assert found["cycles"].solves == found["stability"].stable == 1
        assert {cycle.period for cycle in found["cycles"].by_level.values()} <= {2, 3, 4, 5}
        assert found["probe"].trained.valid == found["perturbation"].hidden.returned == 1
        assert found["alignment"].paths == 4
        assert "Memory is kept between episodes" in (run.path / "report.html").read_text()


def test_the_example_core_is_found_in_the_current_folder(monkeypatch, tmp_path):
    (tmp_path / "own_core.py").write_text((EXAMPLES / "own_core.py").read_text())
    monkeypatch.setattr("sys.path", [*sys.path])
    run = train("es", CORRIDOR | {"model.core": "own_core:LeakyRNN"})
    assert rayexp.analyze(run, only="spectrum")["spectrum"].size == 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.id": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env.id": "nowhere:make"}, "Can't import env.id=nowhere:make"),
        ({"env.id": "builtins:dict"}, "made a dict"),
        ({"env.id": lambda: None}, "defined at the top of a module"),
        ({"env.position": "missing"}, "env.position=missing must give two numbers"),
        ({"env.size": 5}, "env.size is for the grid maze"),
        ({"model.core": "os:system"}, "subclass of torch.nn.Module"),
        ({"model.core": "torch.nn:GRUCell"}, r"return \(outputs, state\)"),
        ({"model.core": "torch.nn:GRUCell", "model.memory_bias": 1}, "model.memory_bias=0"),
    ],
)
def test_a_bad_task_or_core_is_named_and_nothing_is_written(settings, message, tmp_path):
    with pytest.raises(rayexp.InputError, match=message):
        train("es", settings)
    assert not list(tmp_path.iterdir())
