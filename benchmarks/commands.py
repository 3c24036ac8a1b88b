"""Seconds for each command: small through each interface, and larger from the shell.

A first use has no compiled kernels but those of the rows above it. Python has already imported
everything. The job goes to a one-node cluster on this machine.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.command_cases import CASES, prepare
from benchmarks.counted import multiply_adds
from benchmarks.timing import alone, median_rate
from tests.two_nodes import TwoNodes

ROOT = Path(__file__).parents[1]
PLAYS = "evaluate", "analyze", "compare", "gallery"


def clear():
    """What the last command left."""
    Path("gallery.png").unlink(missing_ok=True)
    for results in Path().glob("*48/results/*"):
        shutil.rmtree(results) if results.is_dir() else results.unlink()
    for folder in *Path().glob("runs/*-*"), Path("counts"):
        shutil.rmtree(folder, ignore_errors=True)
    Path("counts").mkdir()


def timed(words, module="rayexp"):
    """Seconds, and the peak PSS of all its processes in GB."""
    clear()
    env = os.environ | {"PYTHONPATH": str(ROOT), "COUNTS": os.path.abspath("counts")}
    env["NUMBA_CACHE_DIR"], began, peak = os.path.abspath("kernels"), time.perf_counter(), 0
    command = sys.executable, "-m", module, *words
    with open("log", "w") as log, psutil.Popen(command, stdout=log, stderr=log, env=env) as process:
        while True:
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                assert not process.wait(2), Path("log").read_text()
                return time.perf_counter() - began, peak / 1e9
            with suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_full_info().pss for each in family))


def arithmetic():
    """The last command's multiply-adds. Learning a step takes three times those of playing it."""
    import rayexp

    total = sum(np.fromfile(file)[0] for file in Path("counts").iterdir())
    for curve in () if total else Path("runs").glob("*-*/**/curve.json"):
        policy = rayexp.load_policy(curve.parent)
        passes = 1 + 3 * policy.config.ppo.epochs * (policy.config.method == "ppo")
        total += passes * policy.curve[-1]["steps"] * multiply_adds(policy)
    return total


def peak_rate():
    """Multiply-adds per second of torch's float32 matrix product, on all cores."""
    import torch

    matrix = torch.randn(1024, 1024)
    return median_rate(lambda: 1024 * (matrix @ matrix).numel(), 30)


def in_shell(case, peak):
    small, usual, large = map(case.at, (case.small, case.usual, 10 * case.usual))
    found = {"first_use": timed(small)[0], "rayexp": timed(small)[0], "usual": timed(usual)[0]}
    if case.has_workers:
        found["one_worker"] = timed([*usual, "workers=1"])[0]
    counts = case.words.startswith(PLAYS)
    found["large"], found["large_gb"] = timed(large, "benchmarks.counted" if counts else "rayexp")
    return found | {"large_limit": alone(arithmetic) / peak}


def in_python():
    from rayexp.cli import app

    def call(case):
        clear()
        began = time.perf_counter()
        app(case.at(case.small), standalone_mode=False)
        return time.perf_counter() - began

    for name in "analyze, sb3 on Gymnasium", "train, PPO":  # between them, these import the most
        call(CASES[name])
    return {name: call(case) for name, case in CASES.items()}


def as_job(nodes, case):
    clear()
    words = [
        os.path.abspath(word) if word == "gallery.png" else word for word in case.at(case.small)
    ]
    began = time.perf_counter()
    done = nodes.run("rayexp", "submit", "--", *words, folder="shared")
    assert not done.returncode, done.stdout + done.stderr
    return time.perf_counter() - began


def run():
    cases, peak = {}, alone(peak_rate)
    # Ray's sockets need a short path.
    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as root:
        nodes = TwoNodes(Path(root))
        with chdir(folder := Path(root, "shared")):
            alone(prepare, folder)
            for name, seconds in alone(in_python).items():
                cases[name] = {"headline": False, "peers": {}, "python": seconds}
            try:
                nodes.start_alone(psutil.cpu_count())
                for name, case in CASES.items():
                    cases[name]["job"] = as_job(nodes, case)
            finally:
                nodes.stop()
            for name, case in CASES.items():
                cases[name] |= in_shell(case, peak)
                print(json.dumps({name: cases[name]}), file=sys.stderr, flush=True)
    return {"unit": "seconds", "peak_multiply_adds": peak, "cases": cases}
