"""The megatuner: the stages that search for a spiking network that counts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rayexp.custom_models.attractor.network import Network, random_for
from rayexp.custom_models.attractor.settings import AttractorSettings, ControllerSettings
from rayexp.custom_models.kernels.lessons import CUE_STEPS
from rayexp.errors import SearchError
from rayexp.tuning.objectives import Examiner, Metrics
from rayexp.tuning.settings import MegatuneSettings
from rayexp.tuning.space import Axis, points
from rayexp.tuning.staged import Candidate, Ranking, Scored, Stage

Rankings = Mapping[str, Ranking]

_BATCH_STEPS = 2**22  # about two seconds' work
_PHASE_A_GRID = {
    "phase_a.k_inhib": Axis((6, 8)),
    "phase_a.v_th": Axis((1.6, 1.8)),
    "phase_a.alpha": Axis((0.95, 0.98)),
    "phase_a.w_in": Axis((2, 3)),
    "phase_a.w_attr": Axis((1, 1.5, 2)),
}
_STANDARD: Candidate = {"controller.kind": "standard"}
_MEAN_WINDOW = {
    "transition.eval_window": "meanNoImpulse",
    "transition.learn_window": "meanNoImpulse",
    "transition.exclude_first": 1,
}
_PUBLISHED_PHYSICS = _MEAN_WINDOW | {"physics.activity": "ema_spike", "physics.beta": 0.06}
_PUBLISHED_GUARDRAIL = _MEAN_WINDOW | {
    "physics.k_inhib": 8.62,
    "physics.v_th": 1.67,
    "physics.alpha": 0.73,
    "physics.w_in": 3,
    "physics.w_attr": 1.8,
    "physics.activity": "spike",
    "training.eta_trans": 0.22,
    "transition.gate_steps": 40,
    "transition.tail_steps": 10,
}
_SHORT_TEST: Candidate = {"test.free_steps": 300, "test.counts": 10}


def stages(settings: MegatuneSettings, snapshot: Network | None) -> list[Stage]:
    search, published, plain = settings.search, settings.published, settings.plain

    def drawn(name: str, limit: int) -> list[Candidate]:
        return points(settings.axes(name), limit, random_for(plain.seed, f"{name} points"))

    def examined(name: str, trials: int, fixed: Mapping[str, Any], seeds: int = 1) -> Stage:
        examiner = Examiner(plain, snapshot, name, trials, fixed, seeds)
        objective = examiner.learning if published else examiner.lasting
        keep = search.physics_keep if name == "physics" else search.finalists
        return Stage(name, proposals[name], objective, keep, batch=_batch(plain, trials * seeds))

    def formed(earlier: Rankings) -> list[Candidate]:
        return _survivors(earlier, "phase_a") if "phase_a" in earlier else [{}]

    physics = drawn("physics", search.candidates)
    windows = drawn("windows", search.window_variants)
    controllers = drawn("controller", search.controller_candidates)
    fresh = [{"seed": (plain.seed + 1 + step) % 2**63} for step in range(search.probe_seeds)]
    proposals: dict[str, Callable[[Rankings], list[Candidate]]] = {
        "physics": lambda earlier: (
            _crossed(formed(earlier), physics) if published else _survivors(earlier, "guardrail")
        ),
        "windows": lambda earlier: _crossed(_survivors(earlier, "physics"), windows),
        "controller": lambda earlier: _crossed(_survivors(earlier, "windows")[:1], controllers),
        "probe": lambda earlier: _crossed([one[1] for one in finalists(settings, earlier)], fresh),
    }

    found = []
    if published and snapshot is None:
        grid = points(_PHASE_A_GRID, 48, random_for(0, "the whole grid"))
        objective = Examiner(plain, None, "phase_a").phase_a
        found.append(Stage("phase_a", lambda _: grid, objective, keep=1, batch=32))
    if published:
        fixed = _STANDARD | _PUBLISHED_GUARDRAIL
        guard = Examiner(plain, snapshot, "guardrail", search.guardrail_trials, fixed)
        found.append(Stage("guardrail", formed, lambda point: _warning(guard.learning(point))))
    else:
        guard = Examiner(plain, None, "guardrail", search.guardrail_trials)
        found.append(Stage("guardrail", lambda _: physics, guard.holding, batch=_batch(plain, 0)))
    fixed = _STANDARD | (_PUBLISHED_PHYSICS if published else _SHORT_TEST)
    found.append(examined("physics", search.physics_trials, fixed))
    stage = examined("windows", search.window_trials, _STANDARD, search.window_seeds)
    found.append(replace(stage, forbids=settings.forbids))
    if plain.controller.kind == "bg":
        found.append(examined("controller", search.controller_trials, {}))
    probe = Examiner(plain, snapshot, "probe", fixed={"training.counting": False}).probe
    return [*found, Stage("probe", proposals["probe"], probe, batch=2)]


def finalists(
    settings: MegatuneSettings, rankings: Rankings
) -> list[tuple[str, Candidate, Scored]]:
    """The stage, the changes and the result of each, with the winner first.

    The controller's stage wins a tie. A candidate from before it gets the controller's defaults.
    """
    _survivors(rankings, "windows")
    defaults = {}
    if "controller" in rankings:
        usual = {f"controller.{key}": value for key, value in ControllerSettings()}
        defaults = {key: usual[key] for key in settings.axes("controller")}
    entries = [
        (stage, defaults | entry.candidate, entry)
        for stage in ("controller", "windows")
        if stage in rankings
        for entry in rankings[stage].kept
    ]
    return sorted(entries, key=lambda entry: -(entry[2].score or 0))[: settings.search.finalists]


def _warning(metrics: Metrics) -> Metrics:
    """The published guardrail has its own bars, and no later stage depends on it."""
    passed = metrics["training_accuracy"] >= 0.1 and metrics["collapse"] <= 0.9
    reason = None if passed else "accuracy under 0.1 or collapse over 0.9"
    return metrics | {"score": metrics["training_accuracy"], "rejected": reason}


def _survivors(rankings: Rankings, stage: str) -> list[Candidate]:
    ranking = rankings[stage]
    if not ranking.kept:
        reasons = [str(entry.error or entry.rejected) for entry in ranking.scored]
        raise SearchError(
            f"None of the {len(reasons)} candidates passed the stage {stage} (most often: "
            f"{max(sorted(set(reasons)), key=reasons.count)}). Raise search.candidates, or change "
            "the search's axes."
        )
    return [entry.candidate for entry in ranking.kept]


def _crossed(parents: list[Candidate], variants: list[Candidate]) -> list[Candidate]:
    return [parent | variant for parent in parents for variant in variants]


def _batch(settings: AttractorSettings, trials: int) -> int:
    """Outside the published protocol, each candidate has its own Phase A and free runs too."""
    steps = trials * (CUE_STEPS + settings.transition.horizon) + 30_000 * (not settings.published)
    return max(_BATCH_STEPS * 10 // (steps * settings.network.symbols), 1)
