"""Writes a run's `report.html`: one page, with its figures inside it."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from rayexp.runs import Run


def write_page(run: Run, template: str, figures: Mapping[str, Figure], **context: Any) -> None:
    pages = Environment(
        loader=PackageLoader("rayexp", "templates"), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template(template).render(
        about=run.read("run.json"),
        config_text=run.file("config.yaml").read_text("utf-8"),
        images={name: _save(run, name, figure) for name, figure in figures.items()},
        **context,
    )
    with run.writing("report.html") as path:
        path.write_text(page, "utf-8")


def _save(run: Run, name: str, figure: Figure) -> str:
    with run.writing(f"figures/{name}.png") as path:
        figure.savefig(path, dpi=130)
        return b64encode(path.read_bytes()).decode()
