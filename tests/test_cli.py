import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import rayexp
from rayexp.runs import Run
from tests.processes import (
    alive,
    background,
    command,
    free_port,
    needs_namespaces,
    wait_for,
)
from tests.support import (
    SMALL,
    SMALL_ANALYSES,
    arguments,
    same_weights,
)


def test_help_loads_nothing_heavy():
    script = "import sys, rayexp.cli; print({'torch', 'ray', 'mlflow', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train maze-ppo-gur", "Did you mean maze-ppo-gru?"),
        ("train maze-es-gru es.sigam=1", "Did you mean es.sigma?"),
        ("train maze-es-gru seed 1", "KEY=VALUE"),
        ("train maze-es-gru --resume", "no run of maze-es-gru"),
        ("train maze-es-gru workers=4000", "this machine's limit"),
        ("evaluate nowhere", "nowhere is neither"),
        ("evaluate maze-es-gru env.feedback=false", "env.feedback=True"),
        ("analyze maze-es-gru --only cycle", "Did you mean cycles?"),
        ("train ring", "rayexp can train ring"),
        ("can train k_inhib=3", "Did you mean physics.k_inhib?"),
        ("ui", "has no runs"),
        ("sweep maze-es-gru es.sigma=loguniform(0,1)", "es.sigma=loguniform(0, 1)"),
        ("submit -- trian maze-es-gru", "Did you mean train?"),
    ],
)
def test_bad_input_exits_2_with_one_line(words, message):
    done = command(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line
    assert not list(Path().iterdir())


def test_json_is_alone_on_standard_output():
    scores = json.loads(command("evaluate", "maze-es-gru", "levels=32", "--json").stdout)
    assert scores == vars(rayexp.evaluate("maze-es-gru", overrides={"levels": 32}))
    found = json.loads(
        command("analyze", "maze-es-gru", "--only", "cycles", "levels=4", "--json").stdout
    )
    assert found["cycles"]["levels"] == 4


@pytest.mark.parametrize(("method", "stop"), [("es", signal.SIGINT), ("ppo", signal.SIGKILL)])
def test_a_stopped_run_leaves_no_process_and_resumes_exactly(ray_cluster, method, stop):
    preset, settings = f"maze-{method}-gru", SMALL[method] | {"stop.iterations": 10**6}
    run = Run(Path("run").resolve())
    with background("train", preset, *arguments(settings), "workers=2", "--out", "run") as process:
        wait_for(lambda: run.iterations >= 4)
        children = process.children(recursive=True)
        if stop == signal.SIGKILL:  # Ray's two agents spend a minute trying to report a kill
            children = [child for child in children if "Agent" not in child.name()]
        # A terminal sends Ctrl-C to the whole group; a kill reaches the one process.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        assert process.wait(60) == (130 if stop == signal.SIGINT else -stop)
        assert len(children) > 3
        assert "Traceback" not in Path("log").read_text()

        longer = {"stop.iterations": run.iterations + 2, "workers": 0}
        done = command("train", "run", *arguments(longer), "--resume", "--json")
        assert json.loads(done.stdout)["iterations"] == longer["stop.iterations"]
        wait_for(lambda: not any(map(alive, children)), 0 if stop == signal.SIGINT else 30)
    unbroken = rayexp.train(preset, settings | longer)
    assert same_weights(rayexp.load_policy(run), rayexp.load_policy(unbroken))


def test_the_ui_serves_this_folders_runs_on_loopback():
    rayexp.train("maze-es-gru", SMALL["es"] | {"workers": 0, "stop.iterations": 1})
    port = free_port()
    address = (
        f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=rayexp"
    )

    def experiment():
        with suppress(OSError), build_opener(ProxyHandler({})).open(address) as reply:
            return json.load(reply)["experiment"]

    with background("ui", "--port", str(port)) as process:
        wait_for(experiment)
        sockets = [s for p in process.children(recursive=True) for s in p.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


@needs_namespaces
def test_the_defaults_contact_nobody():
    home = Path("home").resolve()
    home.mkdir()
    isolated = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    traced = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        "trace",
        "-e",
        "bind,listen,connect,sendto,sendmsg,sendmmsg",
    )
    two, es = {"workers": 2}, SMALL["es"] | {"stop.iterations": 2}
    swept = es | {"es.sigma": "uniform(0.1, 0.2)", "search_alg": "optuna"}
    ppo, probed = SMALL["ppo"] | {"stop.iterations": 2}, SMALL_ANALYSES | {"probe.levels": 2}
    script = f"""
import ray, rayexp
from rayexp.cluster import connected
rayexp.train("maze-ppo-gru", {ppo})
assert not ray.is_initialized()
with connected(2):
    rayexp.train("maze-es-gru", {es | two})
    rayexp.train("maze-ppo-gru", {ppo | {"workers": 1}})
    rayexp.analyze("maze-ppo-rnn", None, {probed | two}, only="probe")
    rayexp.sweep("maze-es-gru", {swept})
"""
    # strace waits for every descendant, so a process left behind would time this out.
    bare = {"PATH": os.environ["PATH"], "HOME": str(home)}
    subprocess.run(
        [*isolated, *traced, sys.executable, "-c", script], env=bare, check=True, timeout=300
    )

    calls = re.findall(
        r'^(\d+) +(\w+)\((\d+),(?:.*?sin6?_port=htons\((\d+)\).*?"(.*?)")?',
        Path("trace").read_text(),
        re.M,
    )
    loopback = "127.0.0.1", "::1", "::ffff:127.0.0.1"
    bound, listening = {}, []
    for thread, call, descriptor, port, host in calls:
        if call == "bind":
            bound[thread, descriptor] = host
        elif call == "listen":
            listening.append(bound[thread, descriptor])
        elif host:
            assert host in loopback
            assert port not in ("53", "9090")  # DNS, Prometheus
    assert {host for host in listening if host} <= set(loopback)
    assert any(listening)
    assert {path.name for path in home.iterdir()} <= {".ray", ".cache", ".config"}
