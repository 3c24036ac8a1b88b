"""`report.html`: one page, with its figures inside it, drawn from what the run folder holds."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from rayexp.analysis.figures import learning_curve, paths_and_loops
from rayexp.runs import Run
from rayexp.studies.results import load_examples


def write_report(run: Run) -> None:
    curve, cycles = run.curve, run.result("cycles")
    examples = load_examples(run) if cycles else []
    figures = {"learning_curve": learning_curve(curve)}
    if examples:
        figures["cycles"] = paths_and_loops(examples)
    else:
        (run.path / "figures/cycles.png").unlink(missing_ok=True)
    images = {}
    for name, figure in figures.items():
        with run.writing(f"figures/{name}.png") as path:
            figure.savefig(path, dpi=130)
            images[name] = b64encode(path.read_bytes()).decode()

    pages = Environment(
        loader=PackageLoader("rayexp", "templates"), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template("report.html").render(
        about=run.read("run.json"),
        config=run.config,
        config_text=(run.path / "config.yaml").read_text("utf-8"),
        last=curve[-1],
        evaluation=run.result("evaluation"),
        cycles=cycles,
        levels=[int(example["level"]) for example in examples],
        images=images,
    )
    with run.writing("report.html") as path:
        path.write_text(page, "utf-8")
