import re
from pathlib import Path

import pytest
import yaml

import rayexp
from rayexp.config import TrainConfig
from rayexp.loading import PRESETS, dump, flatten, train_config
from rayexp.study_config import AnalyzeConfig, EvaluateConfig

CLEAN = """preset: maze-ppo-gru
model:
  core: lstm
ppo:
  learning_rate: 0.0005
stop:
  iterations: 10
"""


def load(content):
    Path("mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return train_config("mine.yaml", {})


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        CLEAN.replace("0.0005", "5e-4").replace("10", "1e1"),
        CLEAN.replace("10", "010"),
        CLEAN.replace(":\n  ", "."),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    config = load(saved)
    assert config == load(CLEAN)
    assert (config.model.core, config.ppo.learning_rate, config.stop.iterations) == (
        "lstm",
        5e-4,
        10,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "key: value"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("model.core: gru\nmodel:\n  core: rnn", "model.core is set twice"),
        ("model:\n\tcore: gru", "line 2"),
        ("preset: maze-ppo-gur", "Did you mean maze-ppo-gru"),
        ("seed: 1", "stop.iterations"),
        ("seed: [1, 2]", "single value"),
        ("#" * 70_000, "at most"),
        ("seed: " + "[" * 5000, "mine.yaml"),
        (b"seed: \xff", "mine.yaml"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_its_cause(content, message):
    with pytest.raises(rayexp.InputError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.hiden_size": 8}, "Did you mean model.hidden_size"),
        ({"hidden_size": 8}, "Did you mean model.hidden_size"),
        ({"model.core": "transformer"}, "model.core='transformer'.*mamba"),
        ({"model.hidden_size": 10**6}, "model.hidden_size.*2048"),
        ({"ppo.learning_rate": "nan"}, "ppo.learning_rate"),
        ({"ppo.learning_rate": "0,5"}, "ppo.learning_rate='0,5'"),
        ({"seed": True}, "seed"),
        ({"es.sigma": 0.1}, "no effect with method=ppo"),
        ({"ppo.sequence_length": 7}, "ppo.sequence_length=7.*ppo.trial_steps"),
        ({"ppo.trials": 7, "ppo.minibatches": 4}, "ppo.minibatches=4.*ppo.trials=7"),
        ({"ppo.trials": 60_000, "ppo.trial_steps": 60_000}, "over the limit"),
        ({"model.symmetric": True, "model.hidden_size": 10}, "multiples of 4"),
        ({"env.size": 50}, "env.size=50 and env.wall_density=0.3"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(overrides, message):
    with pytest.raises(rayexp.InputError, match=message):
        rayexp.train("maze-ppo-gru", overrides)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", [path.stem for path in PRESETS.glob("*.yaml")])
def test_a_resolved_preset_reads_back_the_same(name):
    config = train_config(name, {"stop": {"minutes": 1e-5}})
    assert load(yaml.safe_dump(dump(config))) == config


def test_the_manual_lists_every_key():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    others = (train_config(f"{task}-ppo-gru", {}) for task in ("coinrun", "cartpole"))
    configs = TrainConfig(stop={"iterations": 1}), *others, EvaluateConfig(), AnalyzeConfig()
    keys = {key for config in configs for key in flatten(config.model_dump())}
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) == keys
