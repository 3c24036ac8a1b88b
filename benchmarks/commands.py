"""Seconds for each command, small and ten times as large, from the shell, from Python and as a job.

A first use has no compiled kernels but those of the rows above it. Python has run the command once
before. The job goes to a one-node cluster on this machine.
"""

import os
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.timing import alone

MAZE = "env.size=25 env.timeout=1000 model.hidden_size=48"
GAME = "scoring.levels=16 scoring.validation_levels=8"
GRU = "analyze maze-ppo-gru --only"
# Each command, and the small value of its `{}`.
COMMANDS = {
    "evaluate": ("evaluate maze-ppo-gru levels={}", 1024),
    "evaluate, Mamba": ("evaluate maze-ppo-mamba levels={}", 256),
    "evaluate, Procgen": ("evaluate coinrun-ppo-gru episodes=1 levels={}", 50),
    "train, PPO": (f"train maze-ppo-gru {MAZE} ppo.trial_steps=1000 stop.iterations={{}}", 5),
    "train, ES": (f"train maze-es-gru {MAZE} curriculum.first_size=null stop.iterations={{}}", 10),
    "train, PPO on Procgen": (f"train coinrun-ppo-gru {GAME} stop.iterations={{}}", 1),
    "train, ES on Procgen": (f"train coinrun-es-gru {GAME} stop.iterations={{}}", 1),
    "train, PPO on Gymnasium": ("train cartpole-ppo-gru stop.iterations={}", 5),
    "analyze, cycles": (f"{GRU} cycles levels={{}}", 64),
    "analyze, stability": (f"{GRU} stability stability.levels={{}}", 32),
    "analyze, perturbation": (f"{GRU} perturbation perturbation.levels={{}}", 16),
    "analyze, probe": (f"{GRU} probe probe.states={{}}", 2000),
    "analyze, alignment": (f"{GRU} alignment alignment.cycles={{}}", 500),
    "analyze, injection": (f"{GRU} injection alignment.cycles=500 injection.levels={{}}", 64),
    "analyze, emergence": (f"{GRU} emergence emergence.checkpoints=3 emergence.levels={{}}", 64),
    "analyze, fixed_points": (f"{GRU} fixed_points fixed_points.starts={{}}", 4),
    "analyze, spectrum": (f"{GRU} spectrum spectrum.steps={{}}", 40),
    "analyze, a recording": ("analyze {}.npz", 200),
    "compare": ("compare maze-ppo-gru maze-ppo-rnn levels={}", 256),
    "sweep": ("sweep maze-es-gru es.sigma=uniform(0.02,0.1) stop.iterations=5 num_samples={}", 2),
    "can train": ("can train ring network.symbols=30 training.transitions={}", 2000),
    "can megatune": ("can megatune ring-published search.candidates={}", 20),
}


def timed(words, **variables):
    """Seconds, and the peak PSS of all its processes in GB."""
    began, peak = time.perf_counter(), 0
    command, env = [sys.executable, "-m", "rayexp", *words], os.environ | variables
    with (
        open("log", "w+") as log,
        psutil.Popen(command, stdout=log, stderr=log, env=env) as process,
    ):
        while True:
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                assert not process.wait(1), Path("log").read_text()
                return time.perf_counter() - began, peak / 1e9
            with suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_full_info().pss for each in family))


def in_python():
    from rayexp.cli import app

    seconds = {}
    for name, (command, size) in COMMANDS.items():
        for _ in range(2):
            began = time.perf_counter()
            app(command.format(size).split(), standalone_mode=False)
        seconds[name] = time.perf_counter() - began
    return seconds


@contextmanager
def cluster():
    """The tests' own, which has only loopback."""
    from tests.two_nodes import TwoNodes

    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as root:
        nodes = TwoNodes(Path(root))
        try:
            nodes.start_alone(psutil.cpu_count())
            yield nodes
        finally:
            nodes.stop()


def record(folder, trials):
    random = np.random.default_rng(0)
    phases = np.arange(400) % random.integers(5, 50, (trials, 1))
    rows = np.arange(trials)[:, None]
    states, positions = (random.random((trials, 50, n), np.float32)[rows, phases] for n in (48, 2))
    np.savez(folder / f"{trials}.npz", states=states, positions=positions)


def run():
    cases = {name: {"headline": False, "peers": {}} for name in COMMANDS}
    with TemporaryDirectory() as folder, chdir(folder):
        for trials in 200, 2000:
            record(Path(folder), trials)
        for name, (command, size) in COMMANDS.items():
            small, large = (command.format(n).split() for n in (size, 10 * size))
            print(name, file=sys.stderr)
            cases[name] |= {"first_use": timed(small, NUMBA_CACHE_DIR=f"{folder}/kernels")[0]}
            cases[name] |= {"rayexp": timed(small, NUMBA_CACHE_DIR=f"{folder}/kernels")[0]}
            found = timed(large, NUMBA_CACHE_DIR=f"{folder}/kernels")
            cases[name] |= dict(zip(("ten_times", "ten_times_gb"), found, strict=True))
        for name, seconds in alone(in_python).items():
            cases[name]["python"] = seconds
    with cluster() as nodes:
        record(nodes.root / "shared", 200)
        for name, (command, size) in COMMANDS.items():
            began = time.perf_counter()
            done = nodes.run(
                "rayexp", "submit", "--", *command.format(size).split(), folder="shared"
            )
            assert not done.returncode, done.stdout
            cases[name]["job"] = time.perf_counter() - began
    return {"unit": "seconds", "cases": cases}
