"""The `rayexp` command."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rayexp
from rayexp.errors import InputError

if TYPE_CHECKING:
    from rayexp.runs import Run

app = typer.Typer(
    help=rayexp.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or a bundled checkpoint's name.")
]
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as seed=1.", show_default=False),
]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="A new or empty folder to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


@app.command()
def demo(settings: Settings = None, out: Out = None, as_json: Json = False) -> None:
    """Train a small agent, analyse it and write a report."""
    with redirect_stdout(sys.stderr):
        run = rayexp.demo(_overrides(settings), out=out)
    _print(_outcome(run), as_json)


@app.command()
def train(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PRESET|FILE", help="A preset such as maze-ppo-gru, or a YAML file."
        ),
    ],
    settings: Settings = None,
    out: Out = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last checkpoint of a run.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train an agent into a run folder."""
    with redirect_stdout(sys.stderr):
        run = rayexp.train(source, _overrides(settings), out=out, resume=resume)
    _print(_outcome(run), as_json)


@app.command()
def evaluate(run: Source, settings: Settings = None, as_json: Json = False) -> None:
    """Score an agent on test mazes."""
    scores = rayexp.evaluate(run, overrides=_overrides(settings))
    _print(vars(scores), as_json)


@app.command()
def analyze(
    run: Source,
    settings: Settings = None,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...",
            help="Some of cycles, stability, perturbation, probe, alignment, injection, emergence.",
        ),
    ] = None,
    out: Out = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the results and shards that are finished.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Find and test an agent's limit cycles, and write report.html."""
    with redirect_stdout(sys.stderr):
        results = rayexp.analyze(
            run, overrides=_overrides(settings), only=only, out=out, resume=resume
        )
    from rayexp.studies.results import summary

    _print({name: summary(result) for name, result in results.items()}, as_json)


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="Its port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve the MLflow UI for the runs under ./runs."""
    from rayexp.tracking import ui_command

    os.execv(sys.executable, ui_command(port))


def main() -> None:
    log = logging.getLogger("rayexp")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="rayexp")
    except (InputError, OSError, FloatingPointError) as error:
        log.error("Error: %s", error)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _overrides(settings: list[str] | None) -> dict[str, str]:
    overrides = {}
    for setting in settings or []:
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE with no spaces, such as seed=1, not {setting!r}.")
        overrides[key.strip().lower()] = value
    return overrides


def _outcome(run: "Run") -> dict[str, Any]:
    from rayexp.config import ANALYSES

    outcome = {"run_dir": str(run.path), "iterations": run.iterations}
    saved = {name: run.result(name) for name in ("evaluation", *ANALYSES)}
    results = {name: result["result"] for name, result in saved.items() if result}
    return outcome | results | {"report": str(run.path / "report.html")}


def _print(result: Mapping[str, Any], as_json: bool, indent: str = "") -> None:
    if as_json:
        print(json.dumps(result, allow_nan=False))
        return
    for key, value in result.items():
        if isinstance(value, Mapping):
            print(f"{indent}{key}:")
            _print(value, False, indent + "  ")
        elif key == "verdicts":
            for verdict in value:
                print(f"{indent}[{verdict['outcome']}] {verdict['claim']}")
        elif not (isinstance(value, list) and any(isinstance(v, Mapping) for v in value)):
            print(f"{indent}{key}: {_shown(value)}")


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return f"{value:.4g}" if isinstance(value, float) and value < 1000 else str(value)
