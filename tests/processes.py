"""Runs the command line as its users do."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

RAYEXP = sys.executable, "-m", "rayexp"


def command(*words):
    return subprocess.run([*RAYEXP, *words], capture_output=True, text=True, timeout=300)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def background(*words, log="log"):
    with Path(log).open("w") as file:
        process = psutil.Popen([*RAYEXP, *words], stderr=file, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def can_isolate():
    tools = all(map(shutil.which, ("strace", "ip", "unshare")))
    return tools and not subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode


needs_namespaces = pytest.mark.skipif(
    not can_isolate(), reason="needs strace, iproute2 and user namespaces"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
