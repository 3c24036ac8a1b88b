"""Training, scoring and analysing on Procgen."""

import io
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from ray.rllib.core.columns import Columns

import rayexp
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Loop
from rayexp.custom_models.rllib_module import Categorical, PolicyModule
from rayexp.envs.levels import pick_levels
from rayexp.loading import resolve, train_config
from rayexp.policies import RunPolicy, make_env
from rayexp.reproduction import AGENTS, PAPER, page, verdicts_of
from rayexp.studies.subject import Subject
from rayexp.study_config import ANALYSES, GAME_SIZES, AnalyzeConfig
from rayexp.training.ppo_data import RolloutsToBatch
from rayexp.training.rollouts import collect
from tests.support import SMALL_ANALYSES, SMALL_GAMES, same_weights, tracked_runs

ROUGHLY = {"cycles.tolerance": 0.02, "cycles.max_steps": 2000}


def train(method, iterations, out=None, resume=False, **overrides):
    settings = SMALL_GAMES[method] | {"stop.iterations": iterations} | overrides
    return rayexp.train(f"coinrun-{method}-gru", settings, out=out, resume=resume)


@pytest.mark.parametrize(
    ("core", "vision"), [("rnn", "impala"), ("gru", "small"), ("lstm", "small"), ("mamba", "small")]
)
def test_the_learner_replays_uneven_trials_from_bytes(core, vision):
    model = {"model.core": core, "model.vision": vision}
    policy = RunPolicy(train_config("coinrun-ppo-gru", SMALL_GAMES["ppo"] | model))
    module = PolicyModule(model_config={"policy": policy})
    rollouts = [collect(policy, 0, 0, 2), collect(policy, 0, 2, 5)]
    (batch,) = RolloutsToBatch()(
        rl_module={"default_policy": module}, episodes=rollouts, shared_data={}, metrics=Mock()
    ).values()
    # Two episodes of 7 steps, two idle steps, and the start of the next trial.
    played = batch[Columns.LOSS_MASK]
    assert played.reshape(5, 24).tolist() == [[True] * 14 + [False] * 2 + [True] * 8] * 5
    assert (module.frames.dtype, len(module.frames)) == (torch.uint8, 5 * 22)
    remembers = batch[Columns.STATE_IN]["flat"].any(1).tolist()
    assert remembers == [False, True, True, True, False, True] * 5
    firsts = module.frames[batch[Columns.OBS].reshape(5, 24)[:, [0, 16]].ravel()]
    assert len(firsts.unique(dim=0)) == 10
    logits = module.forward_train(batch)[Columns.ACTION_DIST_INPUTS]
    replayed = Categorical(logits).logp(batch[Columns.ACTIONS])
    torch.testing.assert_close(
        replayed[played], batch[Columns.ACTION_LOGP][played], atol=1e-5, rtol=0
    )
    # Nothing follows a trial's last step, which earned nothing.
    assert batch[Columns.VALUE_TARGETS].reshape(5, 24)[:, 13].abs().max() < 1e-6


@pytest.mark.parametrize("method", ["es", "ppo"])
def test_neither_workers_nor_resuming_change_the_result(ray_cluster, method):
    unbroken = rayexp.load_policy(train(method, 3, workers=0))
    train(method, 2, "broken", workers=2)
    resumed = train(method, 3, "broken", resume=True, workers=0)
    assert same_weights(unbroken, rayexp.load_policy(resumed))
    pairs = zip(unbroken.parameters(), RunPolicy(unbroken.config).parameters(), strict=True)
    assert not any(torch.equal(*pair) for pair in pairs)
    assert tracked_runs()["broken"].data.tags["task"] == unbroken.config.game
    assert "mean_return" in (resumed.path / "report.html").read_text()


def test_ppo_learns_coinrun(ray_cluster):
    small = {"model.hidden_size": 32, "model.encoder_size": 32, "scoring.validation_levels": 1}
    batch = {"ppo.trials": 16, "ppo.trial_steps": 128, "ppo.minibatches": 4, "ppo.epochs": 1}
    limits = {
        "env.timeout": 120,
        "scoring.levels": 48,
        "scoring.episodes": 1,
        "stop.iterations": 30,
    }
    run = rayexp.train("coinrun-ppo-gru", small | batch | limits | {"ppo.learning_rate": 0.003})
    scores = run.result("evaluation")["result"]
    assert scores["mean_return"] > scores["random_return"] + 2


def test_each_level_is_scored_once_to_its_end():
    policy, settings = rayexp.load_policy("coinrun-ppo-gru"), {"actions": "greedy", "levels": 6}
    scores = rayexp.evaluate(policy, rayexp.Procgen("coinrun", timeout=150), settings)
    env = rayexp.Procgen("coinrun", timeout=150)
    Loop(Agent(policy), env, pick_levels("test", 6, 0), forget_failures=False, episodes=3).run(450)
    assert sum(scores.episode_returns) == pytest.approx(env.tally.reward.mean())
    assert scores.mean_return == scores.episode_returns[0] == pytest.approx(10 * scores.solved)
    assert scores.mean_return > scores.random_return


def test_a_validated_cycle_closes_on_real_frames():
    policy = rayexp.load_policy("jumper-ppo-gru")
    config = resolve(AnalyzeConfig, {"env": {"game": "jumper", "timeout": 60}}, GAME_SIZES)
    subject, levels = Subject(policy, config), pick_levels("test", 32, 0)
    agent = Agent(subject.trained())
    orbits = [orbit for orbit in subject.orbits(agent, levels) if orbit]
    lasting = subject.lasting(agent, levels)
    assert len(orbits) > 3
    assert {orbit.level for orbit in orbits} <= set(lasting) < set(levels)
    for orbit in orbits:
        env, state = make_env(config.env), torch.from_numpy(orbit.state)[None]
        env.start(np.array([orbit.level]))
        env.restore(orbit.context[None])
        for action in orbit.drive.actions:
            with torch.no_grad():
                readings, state = policy(state, torch.from_numpy(env.observation).float())
            assert readings[0, :15].argmax() == action
            outcome = env.step(action[None], np.ones(1, bool))
        assert outcome.solved[0]
        np.testing.assert_allclose(state[0], orbit.state, atol=1e-4)


def test_every_analysis_runs_and_feeds_the_reproduction_page():
    sizes = {"levels": 12, "env.timeout": 60, "probe.levels": 2} | ROUGHLY
    found = rayexp.analyze("jumper-ppo-mamba", overrides=SMALL_ANALYSES | sizes, out="run")
    assert list(found) == list(ANALYSES)
    assert found["cycles"].levels + found["cycles"].one_step == 12
    assert found["probe"].trained.valid == found["stability"].stable == 1
    film = Image.open(io.BytesIO(Path("run/figures/animation.gif").read_bytes()))
    assert 1 < film.n_frames <= len(found["cycles"].arrays["0/loop"])
    assert "levels of jumper" in Path("run/report.html").read_text()

    assert verdicts_of(found).keys() == PAPER.keys()
    text = page({"jumper-ppo-mamba": found})
    assert "| jumper | not reproduced | not reproduced | trained | not reproduced |" in text
    assert text.count("| `jumper-ppo-mamba` |") == len(PAPER) + 2


def test_a_cycle_may_end_in_defeat_only_if_asked():
    settings = SMALL_ANALYSES | {"levels": 6, "cycles.max_period": 200}
    policy = rayexp.load_policy("bossfight-ppo-gru-short")
    strict, lenient = (
        rayexp.analyze(policy, None, settings | {"orbits.unsolved": flag}, only="perturbation")
        for flag in (False, True)
    )
    assert strict["perturbation"].cycles < lenient["perturbation"].cycles


def test_a_gallery_refuses_more_levels_than_it_can_hold_at_once():
    with pytest.raises(rayexp.InputError, match="limit of 256"):
        rayexp.gallery(["maze-ppo-gru"], {"levels": 257})


def test_a_gallery_shows_agents_of_one_task_on_the_same_levels():
    names = "jumper-ppo-gru", "jumper-ppo-mamba"
    figure = rayexp.gallery(names, {"levels": 8, "env.timeout": 60} | ROUGHLY, kicked=True)
    first, second = ([axes.get_title() for axes in part.axes[::2]] for part in figure.subfigs)
    assert first[0].startswith("Level ")
    assert first[0] == second[0]


def test_the_bundled_agents_are_all_reproduced_and_fit_in_25_megabytes():
    folder = Path(rayexp.__file__).parent / "presets"
    assert {path.parent.name for path in folder.glob("*/run.json")} == AGENTS.keys()
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 25e6


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("coinrun-ppo-gru", {"env.game": "coinrn"}, "env.game='coinrn'.*'coinrun'"),
        ("coinrun-ppo-gru", {"env.size": 8}, "env.size is for the grid maze"),
        ("coinrun-ppo-gru", {"model.symmetric": True}, "model.symmetric is for the grid maze"),
        ("coinrun-ppo-gru", {"ppo.trials": 1024}, "over Procgen's limit"),
        ("maze-ppo-gru", {"env.mode": "hard"}, "env.mode is for Procgen"),
        ("maze-ppo-gru", {"model.vision": "impala"}, "model.vision is for Procgen"),
        ("maze-ppo-gru", {"env.game": "jumper"}, "model.encoder_size"),
    ],
)
def test_a_setting_of_the_other_task_is_named(preset, overrides, message):
    with pytest.raises(rayexp.InputError, match=message):
        rayexp.train(preset, overrides)
    assert not list(Path().iterdir())
