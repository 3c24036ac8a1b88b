import copy
import socket
from contextlib import closing
from importlib.metadata import version

import pytest
import torch
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

import rayexp
from rayexp.capacity import Grant, grant, launchable
from rayexp.jobs.packing import lacking, requirements
from rayexp.loading import train_config
from rayexp.policies import RunPolicy
from rayexp.training.session import make_trainer
from rayexp.workers import Request
from tests.processes import command, free_port
from tests.support import EXAMPLES, SMALL

CLUSTER = yaml.safe_load((EXAMPLES.parent / "cluster.yaml").read_bytes())
NODES = [({"CPU": 4}, 2), ({"CPU": 8, "GPU": 2}, 1)]


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        (Request(None), Grant(16)),
        (Request(None, True), Grant(2, 1, 1)),
        (Request(5, True), Grant(5, 1, 0.3333)),
        (Request(None, True, 0.4), Grant(4, 1, 0.4)),
        (Request(None, True, 0.1), Grant(8, 1, 0.1)),
        (Request(20, True, 0.1, cpus=0), Grant(20, 0, 0.1)),
    ],
)
def test_gpus_are_shared_out(asked, given):
    assert grant(asked, NODES, NODES) == given


@pytest.mark.parametrize(
    ("asked", "room"), [(Request(17), 16), (Request(5, True, 0.4), 4), (Request(9, True), 8)]
)
def test_what_can_never_fit_is_refused(asked, room):
    with pytest.raises(rayexp.InputError, match=f"room for at most {room},"):
        grant(asked, NODES, NODES)


def test_an_autoscaling_cluster_is_judged_at_its_largest():
    now, largest = [({}, 1)], launchable(CLUSTER)
    assert grant(Request(256), now, largest) == Grant(256)
    assert grant(Request(8, True), now, largest) == Grant(8, 1, 0.5)
    assert grant(Request(None), now, largest) == Grant(1)
    with pytest.raises(rayexp.InputError, match="at most 288"):
        grant(Request(289), now, largest)


def test_ray_accepts_the_cluster_file_and_it_opens_no_port():
    validate_config(config := prepare_config(copy.deepcopy(CLUSTER)))
    kinds = config["available_node_types"]
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in kinds.values())
    assert "0.0.0.0" not in str(config)
    assert kinds["cpu"]["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert all((EXAMPLES.parent / path).exists() for path in config["file_mounts"].values())
    (ray,) = (each for each in requirements() if each.name == "ray")
    for image in config["docker"]["image"], kinds["gpu"]["docker"]["worker_image"]:
        assert image.split(":")[1].split("-")[0] in ray.specifier


def test_a_job_installs_only_what_the_cluster_lacks():
    same = {each.name: version(each.name) for each in requirements()}
    assert lacking(same) == []
    assert lacking(same | {"numba": "0.50", "optuna": None}) == [
        f"numba=={same['numba']}",
        f"optuna=={same['optuna']}",
    ]
    with pytest.raises(rayexp.InputError, match=r"has Ray 2\.9"):
        lacking(same | {"ray": "2.9"})


def test_an_address_with_no_cluster_is_refused_before_anything_is_written(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    done = command("train", "maze-ppo-gru")
    assert done.returncode == 2
    assert f"{socket.gethostname()} can't reach" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_job_is_refused_if_its_metrics_would_be_lost(monkeypatch, tmp_path):
    (copy := tmp_path / "runtime_resources/working_dir_files/job").mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(rayexp.InputError, match=r"mlflow\.db would be written in the job's temp"):
        rayexp.train("demo", out=tmp_path / "kept")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(rayexp.InputError, match=r"MLFLOW_TRACKING_URI names .* can't reach"):
        rayexp.train("demo", out=tmp_path / "kept")
    assert not (tmp_path / "kept").exists()


def test_two_learners_take_the_step_of_one(ray_cluster):
    settings = SMALL["ppo"] | {"ppo.trials": 8, "ppo.minibatches": 1, "ppo.learning_rate": 1e-3}
    found = []
    for learners in 1, 2:
        policy = RunPolicy(train_config("maze-ppo-gru", settings | {"ppo.learners": learners}))
        with closing(make_trainer(policy, 0, {})) as trainer:
            found.append((trainer.iterate(), policy.state_dict(), trainer.state()))
    (metrics, *tensors), (shared_metrics, *shared_tensors) = found
    assert shared_metrics == pytest.approx(metrics, rel=1e-4)
    torch.testing.assert_close(shared_tensors, tensors, atol=2e-5, rtol=1e-3)
