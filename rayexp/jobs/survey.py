"""A script that tells what a cluster's head has. It runs there alone, so it imports no rayexp."""

import json
import os
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

REPLY = "survey: "


def installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


if __name__ == "__main__":
    asked = json.loads(Path("question.json").read_bytes())
    answer = {
        "python": sys.version_info[:2],
        "versions": {name: installed(name) for name in asked["packages"]},
        "files": [file for file in asked["files"] if os.path.exists(file)],
        "variables": [name for name in asked["variables"] if os.environ.get(name)],
    }
    print(REPLY + json.dumps(answer))
