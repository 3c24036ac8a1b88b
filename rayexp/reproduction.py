"""Writes the page that sets the limit-cycle paper's claims beside the bundled agents' results."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from rayexp.analysis.verdicts import Claim, Estimate, Verdict
from rayexp.api import analyze, gallery
from rayexp.errors import InputError
from rayexp.loading import PRESETS
from rayexp.runs import Run

_SMALLER = {
    "levels": 128,
    "perturbation.levels": 32,
    "probe.states": 5000,
    "probe.levels": 10,
    "alignment.cycles": 2000,
    "emergence.checkpoints": 2,
}
_BRIEF = _SMALLER | {"levels": 32, "probe.states": 1000, "alignment.cycles": 200}
_UNSOLVED = _BRIEF | {"orbits.unsolved": True}
# The paper's main settings have its sizes. A harvest tries up to two levels for each cycle.
_PAPER_LEVELS = {"alignment.cycles": 10_000, "emergence.levels": 512}
AGENTS: dict[str, Mapping[str, Any]] = {
    "maze-es-gru": {},
    "jumper-ppo-gru": _PAPER_LEVELS,
    "jumper-ppo-mamba": _PAPER_LEVELS,
    "maze-ppo-gru": {},
    **{f"maze-{rest}": _SMALLER for rest in ("ppo-rnn", "ppo-mamba", "es-rnn", "es-mamba")},
    "coinrun-ppo-gru": _SMALLER,
    "coinrun-es-gru-short": _BRIEF,
    "heist-ppo-gru-short": _BRIEF,
    "bossfight-ppo-gru-short": _UNSOLVED,
    "bigfish-ppo-gru-short": _UNSOLVED,
}
GALLERIES = {
    "games": ("coinrun-ppo-gru", "jumper-ppo-gru", "heist-ppo-gru-short", "coinrun-es-gru-short"),
    "cores": (
        "jumper-ppo-gru",
        "jumper-ppo-mamba",
        "maze-ppo-rnn",
        "maze-ppo-gru",
        "maze-ppo-mamba",
    ),
    "kicked": ("jumper-ppo-gru", "bossfight-ppo-gru-short", "bigfish-ppo-gru-short"),
}
_TASKS = "maze", "coinrun", "jumper", "heist", "bossfight", "bigfish"

_ONE_EPISODE = Claim("A period is one episode", "Share of solving cycles that last one episode")
_CLOSES = Claim("Cycles close in the full state space", "Largest L2 closure error", True, "cycles")
_COLLAPSES = Claim(
    "The pseudo-manifold collapses after three modes",
    "Its largest held-out correlation past the third",
    True,
    "paths",
)
_LEADS = Claim(
    "The first mode is strong under every field setting",
    "Its least held-out correlation over the 12",
    unit="paths",
)
_RSA = Claim("Distances agree as closely as in the paper", "RSA correlation", unit="paths")
_ISOMETRIC = "Distances between cycles follow those between paths"
# Each claim's place in the paper, and what the paper reports.
PAPER = {
    "Most levels end in a limit cycle that solves them": (
        "Section 4.1, Figure 3",
        "one for every adapted agent",
    ),
    _ONE_EPISODE.text: ("Appendix E", "periods in step with the episode's length"),
    _CLOSES.text: ("Appendix G", "errors near 1e-5. Here that is also the rule for stopping"),
    "Nearby rollouts converge": ("Figure 5", "an FTLI below 0"),
    "Without training, they diverge": ("Figure 5", "an FTLI above 0"),
    "Training is what makes them converge": ("Figure 5", "a lower FTLI after training"),
    "The cycles are stable": ("Theorem D.6", "that every cycle attracts"),
    "Every step of a cycle contracts": ("Figure 10", "this at 50 steps of 50"),
    "The cycle recovers from a kick to the hidden state": (
        "Figures 4, 13 and 14",
        "a quick return, but a slow one in Bossfight and Bigfish",
    ),
    "The cycle recovers when the agent is moved": ("Figure 4", "a quick return"),
    "Random states reach a cycle that sustains itself": (
        "Section 4.2",
        "this for trained networks alone",
    ),
    "Most driven states end on ghost orbits": ("Figure 15", "this for most of 100,000 states"),
    "Cycles align with behaviour": ("Figures 8 and 9", "alignment above a random control's"),
    "Every mode is above 0.7": ("Figure 9", "10 modes above 0.7"),
    _COLLAPSES.text: ("Figure 20", "a sharp fall after the third mode"),
    "The alignment survives other field settings": ("Figure 22", "this for 12 settings of 12"),
    _LEADS.text: ("Figure 22", "correlations above 0.85"),
    _ISOMETRIC: ("Figure 19", "a high correlation"),
    _RSA.text: (
        "Figure 19",
        "correlations above 0.74: 0.954 for maze-ppo-mamba, 0.847 for jumper-ppo-mamba and "
        "0.747 for jumper-ppo-gru",
    ),
    "A cycle's state holds its level's solution": ("Appendix M", "no search after injection"),
    "The aligned modes alone speed up adaptation": (
        "Figure 23",
        "a fall from about 250 steps to 50",
    ),
    "The memory needs its aligned modes": ("Figure 23", "a return to about 250 steps"),
    "Cycles emerge in training": ("Section 4.1", "cycles as a result of learning"),
}


def reproduce(folder: Path) -> Path:
    """Analyses that `./runs` already has are kept, so a stopped call can simply be repeated."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't make {folder}: {error}. Choose another --out.") from None
    results = {name: analyze(name, overrides=sizes, resume=True) for name, sizes in AGENTS.items()}
    for name, agents in GALLERIES.items():
        gallery(agents, kicked=name == "kicked").savefig(folder / f"gallery-{name}.png", dpi=90)
    (file := folder / "reproduction.md").write_text(page(results), "utf-8")
    return file


def page(results: Mapping[str, Mapping[str, Any]]) -> str:
    """From each bundled agent's analyses."""
    pages = Environment(
        loader=PackageLoader("rayexp", "templates"), undefined=StrictUndefined, trim_blocks=True
    )
    runs = {name: Run.open(PRESETS / name) for name in results}
    trainers = ["-".join(pair) for pair in product(("ppo", "es"), ("rnn", "gru", "mamba"))]
    return pages.get_template("reproduction.md").render(
        paper=PAPER,
        results=results,
        verdicts={name: verdicts_of(studies) for name, studies in results.items()},
        runs=runs,
        sizes=AGENTS,
        tasks=_TASKS,
        trainers=trainers,
    )


def verdicts_of(studies: Mapping[str, Any]) -> dict[str, Verdict]:
    """The analyses' own, and those on the paper's other figures, by claim."""
    found = {verdict.claim: verdict for study in studies.values() for verdict in study.verdicts}
    aligned, cycles = studies["alignment"], studies["cycles"].by_level.values()
    single = np.array([cycle.episodes == 1 for cycle in cycles if cycle.solves])

    def against(claim: Claim, value: float | Estimate | None, bar: float, samples: int) -> Verdict:
        if value is None:
            return claim.untested(samples)
        estimate = value if isinstance(value, Estimate) else Estimate.exact(float(value))
        return claim.judge(estimate, {"the paper's bar": Estimate.exact(bar)}, samples)

    sweep, paths = aligned.arrays.get("sweep"), found["Cycles align with behaviour"].samples
    others = [
        _ONE_EPISODE.judge_means(single, {"half": 0.5}),
        against(_CLOSES, aligned.largest_closure_error, 1e-5, aligned.cycles),
        against(_COLLAPSES, max(aligned.pseudo[3:], default=None), 0.7, paths),
        against(_LEADS, None if sweep is None else sweep[..., 0].min(), 0.85, paths),
        against(_RSA, found[_ISOMETRIC].estimate, 0.74, found[_ISOMETRIC].samples),
    ]
    return found | {verdict.claim: verdict for verdict in others}
