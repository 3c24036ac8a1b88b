"""Jobs on two nodes. The last test kills one of them."""

import json
import shutil
import sqlite3
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import rayexp
from rayexp.runs import Run
from tests.processes import needs_namespaces, wait_for
from tests.support import (
    EXAMPLES,
    SMALL,
    SMALL_ANALYSES,
    SMALL_NETWORK,
    SMALL_SEARCH,
    arguments,
    same_weights,
)
from tests.two_nodes import DASHBOARD, HEAD, MLFLOW, WORKER, TwoNodes

pytestmark = needs_namespaces
SERVED = {"MLFLOW_TRACKING_URI": MLFLOW, "RAYEXP_RUNS": "s3://bucket/runs"}
ON_HEAD = {"RAY_ADDRESS": f"{HEAD}:6379", "folder": "shared"}


@pytest.fixture(scope="module")
def cluster():
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as root:
        nodes = TwoNodes(Path(root))
        try:
            nodes.start()
            yield nodes
        finally:
            nodes.stop()


def submit(cluster, *words, **variables):
    done = cluster.run("rayexp", "submit", "--", *words, "--json", **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def tasks_of(cluster, name):
    """Those that the latest driver ran."""
    tasks = [task for task in cluster.state("tasks") if task["node_id"]]
    last = max(task["job_id"] for task in tasks)
    return [task for task in tasks if task["job_id"] == last and name in task["name"]]


def assert_both_nodes_ran(cluster, name):
    both = set(cluster.ids.values())
    wait_for(lambda: {task["node_id"] for task in tasks_of(cluster, name)} == both, 10)


def assert_tracked(cluster, run_dir):
    with closing(sqlite3.connect(cluster.root / "home/mlflow.db")) as store:
        query = "select run_uuid, status from runs join tags using (run_uuid) where value = ?"
        ((run, status),) = store.execute(query, [run_dir])
    assert status == "FINISHED"
    assert "<html" in cluster.get(f"{MLFLOW}/get-artifact?run_id={run}&path=report.html")


def test_the_example_job_trains_on_both_nodes_and_leaves_history_behind(cluster):
    laptop = cluster.root / "laptop"
    shutil.copytree(EXAMPLES, laptop / "examples")
    for name in "runs/old/weights", ".git/pack", "first/weights", "data.bin":
        (laptop / name).parent.mkdir(parents=True, exist_ok=True)
        with (laptop / name).open("wb") as file:
            file.truncate(150 * 2**20 if "first" not in name else 10)
    (laptop / "first/run.json").write_text("{}")
    (laptop / ".env").write_text(cluster.secret)
    done = cluster.run("examples/job.sh", "--json", **SERVED)
    assert done.returncode == 0, done.stderr
    assert "Training 100%" in done.stderr
    result = json.loads(done.stdout)
    assert result["run_dir"].startswith("s3://bucket/runs/job-")
    assert_both_nodes_ran(cluster, ".relay")
    assert_tracked(cluster, result["run_dir"])

    copies = cluster.root.glob("*/session_latest/runtime_resources/working_dir_files/*/examples")
    assert {path.name for copy in copies for path in copy.parent.iterdir()} == {"examples"}
    scores = cluster.run("rayexp", "evaluate", result["run_dir"], "--json")
    assert json.loads(scores.stdout) == result["evaluation"]


def test_a_ppo_job_on_a_shared_disk_needs_no_set_up_and_equals_a_local_run(cluster, ray_cluster):
    settings = SMALL["ppo"] | {"stop.iterations": 3}
    words = "train", "maze-ppo-gru", *arguments(settings), "workers=2"
    run = Run.open(submit(cluster, *words, folder="shared")["run_dir"])
    assert_both_nodes_ran(cluster, ".relay")
    assert run.path.parent == cluster.root / "shared/runs"
    assert (run.path.parent / "mlflow.db").exists()
    local = rayexp.train("maze-ppo-gru", settings)
    assert same_weights(rayexp.load_policy(run), rayexp.load_policy(local))


def test_probe_and_harvest_shards_are_each_made_on_both_nodes(cluster):
    sizes = {"probe.levels": 4, "alignment.cycles": 512, "workers": 2, "env.size": 5}
    words = "analyze", "maze-ppo-rnn", "--only", "probe,alignment", "--out", "s3://bucket/shards"
    submit(cluster, *words, *arguments(SMALL_ANALYSES | sizes), **SERVED)
    shards = sorted(tasks_of(cluster, "Map"), key=lambda task: task["creation_time_ms"])
    for job in shards[:4], shards[4:]:
        assert {task["node_id"] for task in job} == set(cluster.ids.values())
    assert_tracked(cluster, "s3://bucket/shards")
    assert sum(key.endswith(".parquet") for key in cluster.stored()) == len(shards)


def test_a_plain_ray_job_megatunes_on_both_nodes(cluster):
    settings = arguments(SMALL_NETWORK | SMALL_SEARCH | {"search.tracked": 1})
    words = "rayexp", "can", "megatune", "ring-published", *settings, "--out", "s3://bucket/tuned"
    (cluster.root / "laptop/empty").mkdir()
    job = "ray", "job", "submit", f"--address={DASHBOARD}", "--working-dir=empty"
    served = json.dumps({"env_vars": {"MLFLOW_TRACKING_URI": MLFLOW}})
    done = cluster.run(*job, f"--runtime-env-json={served}", "--", *words)
    assert done.returncode == 0, done.stdout
    assert_both_nodes_ran(cluster, ".train")
    assert_tracked(cluster, "s3://bucket/tuned")


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ("--detach -- train maze-es-gru", {}, "job's temporary folder"),
        ("train maze-es-gru --out here", SERVED, "don't share"),
        ("train demo", {"MLFLOW_TRACKING_URI": "http://me:hush@127.0.0.1:5000"}, "password"),
        ("train demo", {"RAY_AUTH_TOKEN": "wrong"}, "wants its token"),
    ],
)
def test_a_job_that_would_lose_results_or_leak_a_password_exits_2(
    cluster, words, variables, message
):
    before = cluster.stored(), list((cluster.root / "laptop").iterdir())
    done = cluster.run("rayexp", "submit", *words.split(), **variables)
    assert done.returncode == 2
    assert message in (said := done.stdout + done.stderr)
    assert "Traceback" not in said
    assert "hush" not in said
    assert (cluster.stored(), list((cluster.root / "laptop").iterdir())) == before


def test_gpu_work_goes_to_the_node_with_the_gpu_and_nowhere_else(cluster):
    script = """
import ray, rayexp
ray.init(log_to_driver=False)
cuda = {"device": "cuda", "gpus_per_worker": 0.5}
for attempt in (
    lambda: rayexp.train("maze-es-gru", cuda),
    lambda: rayexp.train("maze-ppo-gru", cuda | {"ppo.learners": 2}),
    lambda: rayexp.analyze("maze-es-gru", None, cuda | {"probe.levels": 1}, only="probe"),
    lambda: rayexp.analyze("maze-es-gru", None, cuda, only="alignment"),
    lambda: rayexp.train("maze-ppo-gru", cuda | {"ppo.learners": 4}),
):
    try:
        attempt()
    except rayexp.InputError as error:
        print(error)
"""
    done = cluster.run(sys.executable, "-c", script, CUDA_VISIBLE_DEVICES="", **ON_HEAD)
    *arrived, refused = done.stdout.splitlines()
    # The GPU is only declared, so each kind of work gets as far as looking for it.
    assert [line.partition(" offers")[0] for line in arrived] == [
        f"Ray's node {cluster.ids[WORKER][:12]}"
    ] * 4, done.stderr
    assert "ppo.learners=4, but the Ray cluster has room for at most 2" in refused
    shards = tasks_of(cluster, "Map")
    actors = [actor for actor in cluster.state("actors") if actor["job_id"] == shards[0]["job_id"]]
    placed = [*shards, *(actor for actor in actors if actor["class_name"] == "Worker")]
    assert len(placed) - len(shards) == 3  # an ES actor and two learners
    assert {task["required_resources"]["GPU"] for task in placed} == {0.5}
    # A learner may not have been placed yet when the other's error ends the run.
    assert {task["node_id"] for task in placed} - {None} == {cluster.ids[WORKER]}


def test_no_secret_reaches_a_log_a_run_or_mlflow(cluster):
    folders = "head", "worker", "logs", "shared", "home"
    files = [path for name in folders for path in (cluster.root / name).rglob("*")]
    assert any(path.name.startswith("job-driver-rayexp") for path in files)
    for path in (path for path in files if path.is_file() and path.name != "auth_token"):
        content = path.read_bytes()
        assert cluster.token.encode() not in content, path
        assert cluster.secret.encode() not in content, path


def test_es_outlives_a_node_and_ends_as_an_unbroken_run_does(cluster):
    settings = SMALL["es"] | {"stop.iterations": 150, "checkpoint_every": 1000}
    words = "rayexp", "train", "maze-es-gru", *arguments(settings), "--out", "broken"
    run = Run(cluster.root / "shared/broken")
    with ThreadPoolExecutor() as thread:
        training = thread.submit(cluster.run, *words, **ON_HEAD)
        wait_for(lambda: run.iterations >= 4 or training.done())
        cluster.stop("worker")
        done = training.result()
    assert done.returncode == 0, done.stderr
    assert "A worker was lost" in done.stderr
    unbroken = rayexp.train("maze-es-gru", settings | {"workers": 0})
    assert same_weights(rayexp.load_policy(run), rayexp.load_policy(unbroken))
