import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import rayexp
from rayexp.capacity import Grant
from rayexp.pool import Pool
from rayexp.runs import Run
from tests.processes import RAYEXP, background, free_port, needs_namespaces, wait_for
from tests.support import SMALL, SMALL_ANALYSES, arguments, same_weights

ALONE = SMALL["es"] | {"workers": 0}


@contextmanager
def killing_one(title, when=lambda: True):
    """Of this process's own Ray workers, the first that shows `title`."""

    def kill():
        for child in psutil.Process().children(recursive=True) if when() else ():
            with suppress(psutil.NoSuchProcess):
                if " ".join(child.cmdline()).startswith(title):
                    child.kill()
                    return True

    with ThreadPoolExecutor() as thread:
        killed = thread.submit(wait_for, kill, 60)
        yield
        killed.result()


def assert_ends_as_unbroken(run, preset, settings):
    unbroken = rayexp.train(preset, settings | {"workers": 0})
    assert same_weights(rayexp.load_policy(run), rayexp.load_policy(unbroken))


@pytest.mark.parametrize(("method", "workers", "iterations"), [("es", 2, 100), ("ppo", 1, 24)])
def test_a_killed_worker_is_replaced_and_changes_nothing(
    ray_cluster, caplog, method, workers, iterations
):
    preset, run = f"maze-{method}-gru", Run.at("run")
    settings = SMALL[method] | {"stop.iterations": iterations, "workers": workers}
    with killing_one("ray::Worker", lambda: run.iterations >= 2):
        rayexp.train(preset, settings, out=run)
    assert "A worker was lost" in caplog.text
    assert_ends_as_unbroken(run, preset, settings)


def test_a_killed_ray_data_worker_is_replaced(ray_cluster):
    policy, settings = rayexp.load_policy("maze-es-gru"), SMALL_ANALYSES | {"probe.levels": 3}
    with killing_one("ray::Map"):
        found = rayexp.analyze(policy, overrides=settings | {"workers": 1}, only="probe")
    assert found == rayexp.analyze(policy, overrides=settings, only="probe")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_team_outlives_its_leader_or_a_member(ray_cluster, monkeypatch, victim):
    class Squarer:
        def work(self, share, doomed):
            if doomed == os.getpid():
                os._exit(1)
            return os.getpid(), [number**2 for number in share]

    monkeypatch.setattr("rayexp.pool.DIRECT", 1)
    with closing(Pool(Grant(3), Squarer)) as pool:
        wait_for(lambda: len(pool.map("work", 3, None)) == 3)
        processes = [process for process, _ in pool.map("work", 3, None)]
        assert list(map(len, pool._teams)) == [2, 1]
        results = pool.map("work", 10, processes[victim])
    assert [square for _, squares in results for square in squares] == [n**2 for n in range(10)]
    assert processes[victim] not in dict(results)


def test_work_that_always_kills_its_worker_ends_in_an_error(ray_cluster, monkeypatch):
    class Doomed:
        def work(self, share):
            os._exit(1)

    monkeypatch.setattr("rayexp.pool.ATTEMPTS", 2)
    pool = Pool(Grant(2), Doomed)
    with pytest.raises(rayexp.WorkerError, match="Check their memory"):
        pool.map("work", 1)
    pool.close()


def test_a_driver_killed_within_a_checkpoint_resumes_from_the_one_before():
    script = """
import os, sys, rayexp.cli
def die(event, details):
    if event == "open" and str(details[0]).endswith("000004/trainer.safetensors"):
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
rayexp.cli.main()
"""
    settings = ALONE | {"stop.iterations": 6}
    words = "train", "maze-es-gru", *arguments(settings), "--out", "run"
    assert subprocess.run([sys.executable, "-c", script, *words]).returncode == -9
    assert list(Path("run").rglob("000004/policy.safetensors"))
    assert Run.open("run").iterations == 2
    run = rayexp.train("run", resume=True)
    assert [row["iteration"] for row in run.curve] == [0, 1, 2, 4, 6]
    assert not run.glob(".partial*")
    assert_ends_as_unbroken(run, "maze-es-gru", settings)


@needs_namespaces
def test_a_full_disk_is_named_and_destroys_nothing():
    Path("disk").mkdir()
    settings = ALONE | {"stop.iterations": 8, "checkpoint_every": 1}
    script = 'mount -t tmpfs -o size=120k none disk && "$@"; code=$?; cp -r disk/run .; exit $code'
    words = *RAYEXP, "train", "maze-es-gru", *arguments(settings), "--out", "disk/run"
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *words], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert all(text in done.stderr.splitlines()[-1] for text in ("disk/run/", "No space left"))
    assert 0 < Run.open("run").iterations < 8
    assert_ends_as_unbroken(rayexp.train("run", resume=True), "maze-es-gru", settings)


def test_a_result_that_cant_be_saved_leaves_the_one_before(monkeypatch):
    def analyze(levels):
        sizes = SMALL_ANALYSES | {"levels": levels}
        rayexp.analyze("maze-es-gru", None, sizes, only="cycles", out="run", resume=True)

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    analyze(2)
    before = {path: path.read_bytes() for path in Path("run/results").iterdir()}
    monkeypatch.setattr("numpy.savez_compressed", full)
    with pytest.raises(OSError, match="No space left"):
        analyze(3)
    assert {path: path.read_bytes() for path in Path("run/results").iterdir()} == before


@pytest.mark.parametrize("name", ["policy", "trainer"])
def test_one_flipped_bit_in_a_checkpoint_is_caught(name):
    run = rayexp.train("maze-es-gru", ALONE | {"stop.iterations": 1})
    content = bytearray((file := run.checkpoints[-1] / f"{name}.safetensors").read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)
    with pytest.raises(rayexp.InputError, match=rf"000001/{name}\.safetensors: it is damaged"):
        rayexp.train(run, {"stop.iterations": 2}, resume=True)
    assert (run.iterations, file.read_bytes()) == (1, content)


def test_of_two_commands_given_one_folder_only_one_writes_it():
    words = "train", "maze-es-gru", *arguments(ALONE), "stop.iterations=1000000", "--out", "run"
    with background(*words, "seed=0") as first, background(*words, "seed=1") as second:
        wait_for(lambda: Run.at("run").iterations and 2 in (first.poll(), second.poll()))
        assert [first.poll(), second.poll()][Run.open("run").config.seed] is None
        with pytest.raises(rayexp.InputError, match="Another command"):
            rayexp.train("run", resume=True)


def test_an_mlflow_outage_neither_stops_training_nor_loses_metrics(monkeypatch):
    port, run = free_port(), Run.at("run")
    words = "train", "maze-es-gru", *arguments(ALONE), "stop.iterations=1000000", "--out", "run"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('served.db').resolve()}")
    with background("ui", "--port", str(port), log="served") as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hush@127.0.0.1:{port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
        wait_for(lambda: "startup complete" in Path("served").read_text())
        client = MlflowClient()

        def tracked():
            experiment = client.get_experiment_by_name("rayexp")
            return client.search_runs([experiment.experiment_id])[0]

        with background(*words) as training:
            wait_for(lambda: run.iterations >= 2)
            os.killpg(server.pid, signal.SIGSTOP)
            saved = len(run.checkpoints)
            wait_for(lambda: "MLflow is behind" in Path("log").read_text())
            assert len(run.checkpoints) > saved + 1
            os.killpg(server.pid, signal.SIGCONT)
            training.terminate()
            assert training.wait(60) == 130
        assert tracked().info.status == "KILLED"
        history = client.get_metric_history(tracked().info.run_id, "validation.solved")
    assert sorted(point.step for point in history) == [row["steps"] for row in run.curve]
    assert "hush" not in Path("log").read_text()
