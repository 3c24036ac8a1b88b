import json
import sys
from contextlib import redirect_stdout
from importlib import import_module
from typing import Annotated, Literal

import typer
from joblib import cpu_count

Peers = Literal["es", "ppo", "mamba", "probe", "alignment", "can"]
Name = Literal[Peers, "scaling", "cuda", "widths", "commands", "functions", "everything"]


def main(
    name: Name,
    as_json: Annotated[bool, typer.Option("--json")] = False,
):
    """Time rayexp and its peers in turn. `ratio` is the speed-up in the slowest headline case."""
    with redirect_stdout(sys.stderr):
        result = import_module(f"benchmarks.{name}").run()
    cases = result["cases"]
    for case in cases.values():
        if case["peers"]:
            case["ratio"] = case["rayexp"] / max(case["peers"].values())
    ratio = min((case["ratio"] for case in cases.values() if case["headline"]), default=None)
    result = {"benchmark": name, "cores": cpu_count(), "ratio": ratio, **result}
    print(json.dumps(result, indent=None if as_json else 2))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
