"""A policy's report, drawn from what the run folder holds."""

from base64 import b64encode
from collections.abc import Callable
from functools import partial
from typing import Any

from plotly.offline import get_plotlyjs

from rayexp.analysis.figures import acyclic, alignment, cycles, dynamics, games, scenes, training
from rayexp.analysis.figures.style import Arrays
from rayexp.pages import write_page
from rayexp.runs import Run
from rayexp.settings import Settings
from rayexp.studies.injection import CONDITIONS
from rayexp.studies.results import load_arrays
from rayexp.study_config import ACYCLIC, ANALYSES

# Each drawing's analysis, the array without which there is nothing to draw, and its function.
Drawings = dict[str, tuple[str, str, Callable[[Arrays], Any]]]

_ANIMATION = "figures/animation.gif"
_FIGURES: Drawings = {
    "cycles": ("cycles", "0/loop", cycles.paths_and_loops),
    "ftli": ("stability", "ftli", dynamics.ftli),
    "spectra": ("stability", "multipliers", dynamics.spectra),
    "recovery": ("perturbation", "loop", dynamics.recovery),
    "probe": ("probe", "trained/shares", dynamics.landscape),
    "spectrum": ("alignment", "held_out", alignment.spectrum),
    "correspondence": ("alignment", "held_out", alignment.correspondence),
    "manifolds": ("alignment", "held_out", alignment.manifolds),
    "similarity": ("alignment", "held_out", alignment.similarity),
    "sweep": ("alignment", "held_out", alignment.sweep),
    "injection": ("injection", "level", partial(alignment.convergence, conditions=CONDITIONS)),
    "emergence": ("emergence", "steps", training.emergence),
    "fixed_points": ("fixed_points", "visited", acyclic.fixed_points),
    "lyapunov": ("spectrum", "exponents", acyclic.spectrum),
    "loops": ("loops", "0/loop", cycles.recorded_loops),
}
_SCENES: Drawings = {
    "loops": ("cycles", "0/loop", scenes.loops),
    "recorded": ("loops", "0/loop", scenes.loops),
    "orbits": ("probe", "example_level", scenes.orbits),
    "manifolds": ("alignment", "held_out", scenes.manifolds),
}


def write_report(run: Run, config: Settings | None = None) -> None:
    """A folder that holds no training gives its settings."""
    names, curve = ("loops", *ANALYSES, *ACYCLIC), run.curve
    results = {name: saved for name in names if (saved := run.result(name))}
    arrays = {name: load_arrays(run, name) for name in results}

    def drawn(drawings: Drawings) -> dict[str, Any]:
        return {
            name: draw(arrays[analysis])
            for name, (analysis, needed, draw) in drawings.items()
            if needed in arrays.get(analysis, ())
        }

    figures = drawn(_FIGURES) | (
        {"learning_curve": training.learning_curve(curve)} if curve else {}
    )
    turnable, shown = drawn(_SCENES), cycles.examples(arrays.get("cycles", {}))
    film = games.animation(shown[0]) if shown and "frames" in shown[0] else b""
    for name in _FIGURES.keys() - figures:
        run.remove(f"figures/{name}.png")
    if film:
        with run.writing(_ANIMATION) as path:
            path.write_bytes(film)
    else:
        run.remove(_ANIMATION)

    write_page(
        run,
        "report.html",
        figures,
        config=config or run.config,
        last=curve[-1] if curve else None,
        evaluation=run.result("evaluation"),
        results=results,
        missing=[name for name in ANALYSES if name not in results and "loops" not in results],
        verdicts=[v for saved in results.values() for v in saved["result"].get("verdicts", ())],
        levels=[int(example["level"]) for example in shown],
        animation=b64encode(film).decode(),
        conditions=CONDITIONS,
        scenes=turnable,
        plotly=get_plotlyjs() if turnable else "",
    )
