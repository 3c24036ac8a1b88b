"""The `rayexp` command."""

import atexit
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rayexp
from rayexp.errors import InputError, SearchError, WorkerError
from rayexp.formats import check_format
from rayexp.printing import print_result, print_table

if TYPE_CHECKING:
    from rayexp.runs import Run

app = typer.Typer(
    help=rayexp.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
can = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
app.add_typer(can, name="can", help="Spiking attractor networks that learn to count.")

Source = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, a bundled checkpoint's name, or a file.")
]
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as seed=1.", show_default=False),
]
Out = Annotated[
    str | None, typer.Option(metavar="DIR", help="A new or empty folder, or storage URI.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with a run that was stopped.")]
Network = Annotated[
    str | None,
    typer.Argument(
        metavar="[PRESET|FILE]",
        help="ring, snake, ring-published, snake-published, or a YAML or megatuner's file.",
        show_default=False,
    ),
]
Runs = Annotated[
    list[str], typer.Argument(metavar="RUN... [KEY=VALUE]...", help="Run folders or bundled names.")
]
Format = Annotated[
    str | None,
    typer.Option(
        metavar="sb3|rllib|torch", help="Open another library's policy. This can run its code."
    ),
]
Env = Annotated[
    str | None,
    typer.Option(metavar="ID", help="A Gymnasium id, or a module:function that makes one."),
]
Normalizer = Annotated[str | None, typer.Option(metavar="FILE", help="sb3's saved VecNormalize.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


@app.command()
def demo(settings: Settings = None, out: Out = None, as_json: Json = False) -> None:
    """Train a small agent, analyse it and write a report."""
    with redirect_stdout(sys.stderr):
        run = rayexp.demo(_overrides(settings), out=out)
    print_result(_outcome(run), as_json)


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
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Train an agent into a run folder."""
    with redirect_stdout(sys.stderr):
        run = rayexp.train(source, _overrides(settings), out=out, resume=resume)
    print_result(_outcome(run), as_json)


@app.command()
def evaluate(
    run: Source,
    settings: Settings = None,
    format: Format = None,
    env: Env = None,
    normalizer: Normalizer = None,
    as_json: Json = False,
) -> None:
    """Score an agent on test levels."""
    with redirect_stdout(sys.stderr):
        scores = rayexp.evaluate(_policy(run, format, normalizer), env, _overrides(settings))
    print_result(vars(scores), as_json)


@app.command()
def analyze(
    run: Source,
    settings: Settings = None,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...",
            help="Some of cycles, stability, perturbation, probe, alignment, injection, emergence, "
            "fixed_points, spectrum.",
        ),
    ] = None,
    format: Format = None,
    env: Env = None,
    normalizer: Normalizer = None,
    out: Out = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the results and shards that are finished.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Find and test the limit cycles of an agent, or of a recording, and write report.html."""
    with redirect_stdout(sys.stderr):
        results = rayexp.analyze(
            _policy(run, format, normalizer),
            env,
            _overrides(settings),
            only=only,
            out=out,
            resume=resume,
        )
    from rayexp.studies.results import summary

    print_result({name: summary(result) for name, result in results.items()}, as_json)


@app.command()
def compare(words: Runs, out: Out = None, as_json: Json = False) -> None:
    """Set agents side by side on the same levels, and align their manifolds."""
    runs, overrides = _runs_and_overrides(words)
    with redirect_stdout(sys.stderr):
        found = rayexp.compare(runs, None, overrides, out=out)
    from rayexp.studies.results import summary

    result = summary(found)
    if not as_json:
        print_table(result["agents"], "name", "core", "score", "median_period")
        print_table(result["pairs"], "first", "second", "levels", "mean_held_out", "untrained")
    print_result(result, as_json)


@app.command()
def gallery(
    words: Runs,
    out: Annotated[str, typer.Option(metavar="FILE", help="A new PNG file.")] = "gallery.png",
    kicked: Annotated[bool, typer.Option("--kicked", help="Add recoveries from kicks.")] = False,
) -> None:
    """Draw agents' loops beside their levels."""
    file = Path(out).expanduser()
    if file.exists() or file.suffix.lower() != ".png" or not file.parent.is_dir():
        raise InputError(f"--out {out} must name a new .png file in a folder that exists.")
    from rayexp.starting import check_kept

    check_kept(file, "Draw it on your own machine, or set --out")
    rayexp.gallery(*_runs_and_overrides(words), kicked=kicked).savefig(file, dpi=130)
    print(file.resolve())


@app.command()
def reproduce(
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for the page and its pictures.")
    ] = "docs",
) -> None:
    """Analyse the bundled agents, and write reproduction.md: the paper's claims beside ours."""
    from rayexp.reproduction import reproduce
    from rayexp.starting import check_kept

    check_kept(out, "Set --out")
    with redirect_stdout(sys.stderr):
        page = reproduce(Path(out).expanduser())
    print(page)


@app.command()
def sweep(
    source: Annotated[
        str, typer.Argument(metavar="FILE|PRESET", help="Settings, some with search spaces.")
    ],
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Train a run for each point of a search space on Ray Tune, and rank them."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with redirect_stdout(sys.stderr):
        found = rayexp.sweep(source, _overrides(settings), out=out, resume=resume)
    rows = json.loads(found.table.to_json(orient="records", double_precision=15))
    if not as_json:
        columns = "point", *found.best_settings, "score", "standard_error", "status"
        print_table(rows[:20], *columns, form=".4g")
    texts = {"run_dir": str(found.run_dir), "best": str(found.best), "report": str(found.report)}
    print_result(vars(found) | texts | {"table": rows}, as_json)


@app.command(context_settings={"allow_interspersed_args": False})
def submit(
    words: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: train maze-es-gru")
    ],
    address: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Ray's dashboard. Default: RAY_ADDRESS, or port 8265 here."
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once the job has passed its checks.")
    ] = False,
) -> None:
    """Run a command as a job on a Ray cluster, and exit with its code."""
    raise typer.Exit(rayexp.submit(words, address=address, detach=detach))


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="Its port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve the MLflow UI for the runs under ./runs."""
    from rayexp.tracking import ui_command

    os.execv(sys.executable, ui_command(port))


@can.command("train")
def can_train(
    source: Network = None,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Train a network, by default ring, and say whether it is an attractor."""
    print_result(_can(rayexp.can.train, source, settings, out, resume), as_json)


@can.command("megatune")
def can_megatune(
    source: Network = None,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Search for a network's settings on Ray Tune, and verify the winner."""
    result = _can(rayexp.can.megatune, source, settings, out, resume)
    if not as_json:
        del result["stages"]
        result["probe"] = {
            key: value for key, value in result["probe"][0].items() if key != "changes"
        }
        for found in result["verification"].values():
            del found["moves"], found["phase_lengths"]
            if found["training_accuracy"] is None:
                del found["training_accuracy"]
    print_result(result, as_json)


@can.command("table")
def can_table(
    source: Network = None,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """The paper's Table 1 over several seeds, or one preset's four cells."""
    result = _can(rayexp.can.table, source, settings, out, resume)
    if not as_json:
        cases = "topology", "controller", "curriculum", "horizon"
        figures = "paper", "training_accuracy", "accuracy", "verdict", "locked_out"
        print_table(result["cells"], *cases, *figures)
    print_result(result, as_json)


def main() -> None:
    # Python would spend a second collecting torch and Ray as it exits. Triton reports it as a leak.
    atexit.register(lambda: "triton" in sys.modules or gc.freeze())  # type: ignore[func-returns-value]
    log = logging.getLogger("rayexp")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="rayexp")
    except (InputError, OSError, FloatingPointError, SearchError, WorkerError) as error:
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


def _runs_and_overrides(words: list[str]) -> tuple[list[str], dict[str, str]]:
    settings = [word for word in words if "=" in word and not os.path.exists(word)]
    return [word for word in words if word not in settings], _overrides(settings)


def _policy(source: str, format: str | None, normalizer: str | None) -> Any:
    if not (format or normalizer):
        return source
    check_format(source, format, normalizer)
    return rayexp.load_policy(source, format, normalizer=normalizer)


def _can(
    command: Callable[..., Any],
    source: str | None,
    settings: list[str] | None,
    out: str | None,
    resume: bool,
) -> dict[str, Any]:
    from pydantic import TypeAdapter

    if source and "=" in source and not os.path.exists(source):
        settings, source = [source, *(settings or [])], None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with redirect_stdout(sys.stderr):
        named = {"source": source} if source else {}
        result = command(**named, overrides=_overrides(settings), out=out, resume=resume)
    fields = TypeAdapter(type(result)).dump_python(result, mode="json")
    return {key: value for key, value in fields.items() if value is not None} | {
        "report": str(result.report)
    }


def _outcome(run: "Run") -> dict[str, Any]:
    from rayexp.study_config import ANALYSES

    outcome = {"run_dir": str(run), "iterations": run.iterations}
    saved = {name: run.result(name) for name in ("evaluation", *ANALYSES)}
    results = {name: result["result"] for name, result in saved.items() if result}
    return outcome | results | {"report": str(run.locate("report.html"))}
