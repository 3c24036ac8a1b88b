"""Policies from other libraries."""

import json
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FilterObservation, FlattenObservation
from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from typer.testing import CliRunner

import rayexp
from rayexp.analysis.systems import jacobians
from rayexp.cli import app
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Loop
from rayexp.study_config import EvaluateConfig
from rayexp.subjects import load, study_config
from tests import tasks
from tests.support import SMALL_ANALYSES, arguments, tracked_runs

QUICK = SMALL_ANALYSES | {"levels": 10, "stability.levels": 10, "spectrum.steps": 20}
QUICK |= {"fixed_points.starts": 4, "perturbation.levels": 10, "probe.levels": 2}
KEPT = QUICK | {"env.memory": "kept"}


def fitted(policy, env):
    config = study_config(EvaluateConfig, None, env, {})
    return load(policy, config), config.env


def recurrent_ppo(kind, env, **policy):
    sizes = {"lstm_hidden_size": 8, "n_lstm_layers": 2} | policy
    model = RecurrentPPO(
        kind, env, n_steps=32, batch_size=32, n_epochs=1, policy_kwargs=sizes, seed=0
    )
    model.learn(32)
    for name, weight in model.policy.named_parameters():  # so that its actions vary
        weight.data *= 0 if "bias" in name else 300 if "action_net" in name else 3
    return model


@pytest.fixture
def saved():
    model = recurrent_ppo("MlpLstmPolicy", VecNormalize(make_vec_env("CartPole-v1", seed=0)))
    model.save("agent.zip")
    model.get_env().save("normalizer.pkl")
    return model


def test_an_sb3_model_acts_as_its_predict_does_and_its_jacobian_is_the_actors(saved):
    policy, task = fitted(
        rayexp.load_policy("agent.zip", "SB3", normalizer="normalizer.pkl"), "CartPole-v1"
    )
    loop = Loop(Agent(policy), policy.make_env(task), np.arange(4), forget_failures=False)
    state, first = None, np.ones(4, bool)
    for _ in range(100):
        seen = saved.get_env().normalize_obs(loop.env.observation)
        expected, state = saved.predict(seen, state, first, deterministic=True)
        step = loop.step()
        assert step.actions.tolist() == expected.tolist()
        first, theirs = step.ended, np.hstack([*state[0], *state[1]])
        assert loop.state.numpy() == pytest.approx(theirs * ~first[:, None], abs=1e-5)

    core, seen = policy.double().core, torch.from_numpy(loop.env.observation[:1]).double()
    at, nudges = loop.state[:1].double(), 1e-6 * torch.eye(32).double()

    def advance(state):
        return core(state, seen.expand(len(state), -1))[1]

    differences = (advance(at + nudges) - advance(at - nudges)).T / 2e-6
    torch.testing.assert_close(jacobians(advance, at)[0], differences)


def test_the_command_reports_on_an_sb3_model_and_says_what_the_rest_needs(saved):
    words = "analyze agent.zip --format sb3 --normalizer normalizer.pkl --env CartPole-v1 --json"
    words = [*words.split(), "--out", "found", *arguments(QUICK)]
    found = json.loads((done := CliRunner().invoke(app, words, catch_exceptions=False)).stdout)
    assert found["probe"]["needs"] == "env.memory=kept"
    assert "env.position" in found["alignment"]["needs"]
    assert found["cycles"]["cycle"] == 1
    assert "Memory is cleared at each episode" in found["cycles"]["verdicts"][0]["note"]
    assert found["spectrum"]["size"] == 32
    assert "<code>alignment</code> needs the agent" in Path("found/report.html").read_text()
    assert "evaluation.mean_return" in tracked_runs()["found"].data.metrics
    made = Path("found/results/cycles.json").stat().st_mtime_ns
    assert CliRunner().invoke(app, [*words, "--resume"]).stdout == done.stdout
    assert Path("found/results/cycles.json").stat().st_mtime_ns == made
    with pytest.raises(rayexp.InputError, match="another policy's results"):
        rayexp.analyze(tasks.Linear(0.5, 1, outputs=2), "CartPole-v1", out="found", resume=True)


def pixels():
    return ImgObsWrapper(RGBImgPartialObsWrapper(gymnasium.make("MiniGrid-Empty-5x5-v0")))


def parts():
    return FilterObservation(gymnasium.make("MiniGrid-Empty-5x5-v0"), ["image", "direction"])


@pytest.mark.parametrize(
    ("kind", "env", "more"),
    [
        ("CnnLstmPolicy", pixels, {}),
        (
            "MultiInputLstmPolicy",
            lambda: gymnasium.wrappers.TimeAwareObservation(
                gymnasium.make("FrozenLake-v1"), flatten=False
            ),
            {},
        ),
        (
            "MlpLstmPolicy",
            lambda: FlattenObservation(parts()),
            {"shared_lstm": True, "enable_critic_lstm": False},
        ),
        ("MlpLstmPolicy", lambda: gymnasium.make("Pendulum-v1"), {}),
    ],
)
def test_sb3s_other_policies_pass_the_check_of_their_actions(kind, env, more):
    policy, _ = fitted(recurrent_ppo(kind, env(), **more), env)
    assert policy.core.state_size == 32


def rllib(env, connectors=()):
    config = (
        PPOConfig().environment(env).training(train_batch_size=64, minibatch_size=32, num_epochs=1)
    )
    config.env_runners(
        num_env_runners=0, env_to_module_connector=lambda *_: [c() for c in connectors]
    )
    config.rl_module(
        model_config={"use_lstm": True, "lstm_cell_size": 8, "fcnet_hiddens": [8], "max_seq_len": 8}
    )
    (algorithm := config.debugging(seed=0).build_algo()).train()
    return algorithm


@pytest.mark.usefixtures("ray_cluster")
class TestRLlib:
    @pytest.fixture(autouse=True)
    def own_results(self, monkeypatch, tmp_path):
        monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))

    @pytest.mark.parametrize(
        ("env", "connectors"),
        [("FrozenLake-v1", [FlattenObservations]), ("Pendulum-v1", [MeanStdFilter])],
    )
    def test_a_checkpoint_passes_the_check_of_its_actions(self, env, connectors, tmp_path):
        rllib(env, connectors).save_to_path(tmp_path / "saved")
        with pytest.raises(rayexp.InputError, match="name its format"):
            rayexp.load_policy("saved")
        settings = KEPT | {"env.timeout": 10}
        found = rayexp.analyze(
            rayexp.load_policy("saved", "rllib"), env, settings, only="stability,spectrum"
        )
        assert found["spectrum"].size == 16  # without the critic's
        assert found["stability"].contracting == found["stability"].stable == 1

    def test_a_connector_that_we_cannot_copy_is_named(self):
        connectors = [lambda: PrevActionsPrevRewards(n_prev_actions=1), FlattenObservations]
        with pytest.raises(rayexp.InputError, match="connector PrevActionsPrevRewards"):
            rayexp.evaluate(rllib("CartPole-v1", connectors), "CartPole-v1")


@pytest.mark.parametrize("gain", [0.3, -0.9])
def test_continuous_stability_is_that_of_the_closed_loop(gain):
    # An episode's first input is 0, and the other two are h. In open loop it would be 0.5 ** 3.
    expected = 0.5 * (0.5 + gain) ** 2
    found = rayexp.analyze(
        tasks.Linear(0.5, gain, 0.1), tasks.Echo, KEPT, only=["cycles", "stability", "probe"]
    )
    assert found["cycles"].median_period == 3
    assert found["stability"].median_multiplier == pytest.approx(expected, rel=1e-3)
    assert found["stability"].median_ftli == pytest.approx(np.log(expected) / 3, rel=1e-2)
    assert found["probe"].trained.valid == 1


def test_cleared_memory_restarts_from_the_modules_own_first_state():
    policy, task = fitted(tasks.Linear(1.0, 0.0, 1.0, first=0.5, outputs=2), tasks.FourSteps)
    loop, states = (
        Loop(Agent(policy), policy.make_env(task), np.arange(1), forget_failures=False),
        [],
    )
    for _ in range(8):
        states.append(loop.state.item())
        loop.step()
    assert states == [0.5, 1.5, 2.5, 3.5] * 2


@pytest.mark.parametrize("env", [tasks.Noisy, tasks.Ageing])
def test_an_environment_that_does_not_replay_is_detected(env):
    only = "cycles", "stability", "spectrum"
    found = rayexp.analyze(tasks.Linear(0.5, 1.0, outputs=2), env, KEPT, only=only)
    (verdict,) = found["cycles"].verdicts
    assert verdict.outcome == "can't tell"
    assert "replays a level exactly" in verdict.note
    assert "replays a level exactly" in found["stability"].needs
    assert found["spectrum"].exponents == pytest.approx([np.log(0.5)])


class Mixing(tasks.Linear):
    def forward(self, inputs, state):
        return super().forward(inputs.mean(0).expand_as(inputs), state)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_bad_policies_are_named_and_no_file_is_opened_unasked(saved):
    Path("payload.pt").write_bytes(pickle.dumps(Payload()))
    Path("torn.zip").write_bytes(Path("agent.zip").read_bytes()[:999])
    torch.save(tasks.Linear(0.5, 1.0).state_dict(), "weights.pt")
    for attempt, message in [
        (lambda: rayexp.analyze("payload.pt", "CartPole-v1"), "name its format"),
        (lambda: rayexp.load_policy("payload.pt"), "name its format"),
        (lambda: rayexp.load_policy("agent.zip", "sb2"), "sb3"),
        (lambda: rayexp.load_policy("agent.zip", "sb3"), "trained with VecNormalize"),
        (lambda: rayexp.load_policy("torn.zip", "sb3"), "Can't open torn.zip"),
        (lambda: rayexp.load_policy("weights.pt", "torch"), "not a whole module"),
        (lambda: rayexp.analyze(saved), "needs its environment"),
        (lambda: rayexp.analyze(saved, "Acrobot-v1"), "environment that it was trained on"),
        (lambda: rayexp.analyze(tasks.Linear(0.5, 1.0), "CartPole-v1"), "1 outputs"),
        (lambda: rayexp.analyze(Mixing(0.5, 1.0), "Pendulum-v1"), "doesn't reproduce"),
    ]:
        with pytest.raises(rayexp.InputError, match=message):
            attempt()
    assert not Path("ran").exists()
    assert not Path("runs").exists()
