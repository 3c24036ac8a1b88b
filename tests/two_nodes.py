"""Two Ray nodes, an S3 server and an MLflow server, in a network that has only loopback.

Of the folders under `root`, the head can't see `laptop`, and the worker can't see `shared` either.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from platformdirs import user_cache_path

from tests.processes import wait_for

HEAD, WORKER = "127.0.0.2", "127.0.0.3"  # Ray would rewrite 127.0.0.1
DASHBOARD, MLFLOW, S3 = (f"http://127.0.0.1:{port}" for port in (8265, 5000, 9000))
_GET = """
import sys, urllib.request as web
request = web.Request(sys.argv[1], headers={"Authorization": sys.argv[2]})
sys.stdout.buffer.write(web.urlopen(request).read())
"""


class TwoNodes:
    def __init__(self, root):
        self.root, self.token, self.secret = root, secrets.token_hex(32), secrets.token_hex(16)
        for name in "home/.ray", "laptop", "shared", "logs":
            (root / name).mkdir(parents=True)
        (root / "home/.ray/auth_token").write_text(self.token)
        (root / "home/ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks about its cloud
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(root / "home"),
            "RAYEXP_CACHE": str(user_cache_path("rayexp")),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_GRAFANA_HOST": "DISABLED",
            "RAY_PROMETHEUS_HOST": "disabled",
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "1000",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "AWS_ENDPOINT_URL": S3,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "someone",
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }
        self.processes = {}

    def start_alone(self, cpus):
        """The network and the head."""
        script = "ip link set lo up && echo && exec sleep infinity"
        network = psutil.Popen(
            ["unshare", "-rn", "sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True
        )
        self.processes["network"] = network
        network.stdout.readline()
        self.inside = ["nsenter", "-t", str(network.pid), "-U", "-n", "--preserve-credentials"]
        self._node("head", HEAD, ["laptop"], "--head", "--port=6379", f"--num-cpus={cpus}")
        wait_for(lambda: self.get(f"{DASHBOARD}/api/version"))

    def start(self):
        self.start_alone(1)
        self._serve("s3", "moto_server", "--port=9000")
        self._serve("mlflow", "mlflow", "server", "--host=127.0.0.1", "--workers=1")
        ports = "--dashboard-agent-listen-port=0", "--min-worker-port=20000"
        joining = (
            f"--address={HEAD}:6379",
            "--num-cpus=1",
            "--num-gpus=1",
            "--max-worker-port=21000",
            *ports,
        )
        self._node("worker", WORKER, ["laptop", "shared"], *joining)
        wait_for(lambda: len(self.state("nodes")) == 2 and self.get(f"{MLFLOW}/health"))
        self.ids = {node["node_ip"]: node["node_id"] for node in self.state("nodes")}
        self._s3("create_bucket")

    def stop(self, *names):
        for name in names or list(self.processes):
            process = self.processes.pop(name)
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(signal.SIGKILL)
            process.wait()

    def run(self, *words, folder="laptop", **variables):
        return subprocess.run(
            [*self.inside, *words],
            cwd=self.root / folder,
            env=self.env | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def get(self, url):
        token = f"Bearer {self.token}" if url.startswith(DASHBOARD) else "none"
        return self.run(sys.executable, "-S", "-c", _GET, url, token).stdout

    def stored(self):
        return [entry["Key"] for entry in self._s3("list_objects_v2").get("Contents", ())]

    def _s3(self, call):
        reply = f"boto3.client('s3').{call}(Bucket='bucket')"
        script = f"import boto3, json; print(json.dumps({reply}, default=str))"
        return json.loads(self.run(sys.executable, "-c", script).stdout)

    def state(self, kind):
        reply = self.get(f"{DASHBOARD}/api/v0/{kind}?limit=10000&detail=1")
        return json.loads(reply)["data"]["result"]["result"] if reply else []

    def _node(self, name, address, hidden, *options):
        hide = "".join(f"mount -t tmpfs none {self.root / folder} && " for folder in hidden)
        own = f"--node-ip-address={address}", f"--temp-dir={self.root / name}"
        command = "ray", "start", "--block", *own, "--object-store-memory=200000000", *options
        self._serve(name, "unshare", "-m", "sh", "-c", f'{hide}exec "$@"', "sh", *command)

    def _serve(self, name, *words):
        with (self.root / "logs" / name).open("w") as log:
            self.processes[name] = psutil.Popen(
                [*self.inside, *words], cwd=self.root / "home", env=self.env, stdout=log, stderr=log
            )
