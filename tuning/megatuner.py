"""The megatuner: the stages that search for a spiking network that counts."""

from collections.abc import Mapping
from typing import Any

from rayexp.custom_models.attractor.network import Network, random_for
from rayexp.custom_models.attractor.settings import ControllerSettings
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
_STANDARD = {"controller.kind": "standard"}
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
_SHORT_TEST = {"test.free_steps": 300, "test.counts": 10}


def stages(settings: MegatuneSettings, snapshot: Network | None) -> list[Stage]:
    search, published, plain = settings.search, settings.published, settings.plain
    axes = {name: settings.axes(name) for name in ("physics", "windows", "controller")}

    def drawn(name: str, limit: int) -> list[Candidate]:
        return points(axes[name], limit, random_for(settings.seed, f"{name} points"))

    def crossed(parents: list[Candidate], variants: list[Candidate]) -> list[Candidate]:
        return [parent | variant for parent in parents for variant in variants]

    def batch(trials: int) -> int:
        size = trials * (40 + plain.transition.horizon) * plain.network.symbols // 10
        return max(_BATCH_STEPS // (size if published else size + 30_000), 1)

    def tuned(name: str, trials: int, fixed: Mapping[str, Any], seeds: int = 1) -> dict[str, Any]:
        examiner = Examiner(plain, snapshot, name, trials, fixed, seeds)
        objective = examiner.learning if published else examiner.lasting
        return {"name": name, "objective": objective, "batch": batch(trials * seeds)}

    def formed(earlier: Rankings) -> list[Candidate]:
        return _survivors(earlier, "phase_a") if "phase_a" in earlier else [{}]

    found = []
    if published:
        if snapshot is None:
            grid = points(_PHASE_A_GRID, 48, random_for(0, "whole grid"))
            objective = Examiner(plain, None, "phase_a").phase_a
            found.append(Stage("phase_a", lambda _: grid, objective, keep=1, batch=32))
        fixed = _STANDARD | _PUBLISHED_GUARDRAIL
        examiner = Examiner(plain, snapshot, "guardrail", search.guardrail_trials, fixed)
        found.append(Stage("guardrail", formed, lambda point: _warning(examiner.learning(point))))
        found.append(
            Stage(
                propose=lambda earlier: crossed(
                    formed(earlier), drawn("physics", search.candidates)
                ),
                keep=search.physics_keep,
                **tuned("physics", search.physics_trials, _STANDARD | _PUBLISHED_PHYSICS),
            )
        )
    else:
        objective = Examiner(plain, None, "guardrail", search.guardrail_trials).holding
        sample = drawn("physics", search.candidates)
        found.append(Stage("guardrail", lambda _: sample, objective, batch=2 * batch(0)))
        found.append(
            Stage(
                propose=lambda earlier: _survivors(earlier, "guardrail"),
                keep=search.physics_keep,
                **tuned("physics", search.physics_trials, _STANDARD | _SHORT_TEST),
            )
        )
    variants = drawn("windows", search.window_variants)
    found.append(
        Stage(
            propose=lambda earlier: crossed(_survivors(earlier, "physics"), variants),
            keep=search.finalists,
            forbids=settings.forbids,
            **tuned("windows", search.window_trials, _STANDARD, search.window_seeds),
        )
    )
    if plain.controller.kind == "bg":
        options = drawn("controller", search.controller_candidates)
        found.append(
            Stage(
                propose=lambda earlier: crossed(_survivors(earlier, "windows")[:1], options),
                keep=search.finalists,
                **tuned("controller", search.controller_trials, {}),
            )
        )

    fresh = [{"seed": (plain.seed + 1 + step) % 2**63} for step in range(search.probe_seeds)]
    probe = Examiner(plain, snapshot, "probe", fixed={"training.counting": False}).probe

    def probed(earlier: Rankings) -> list[Candidate]:
        return crossed([changes for _, changes, _ in finalists(settings, earlier)], fresh)

    return [*found, Stage("probe", probed, probe, batch=2)]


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
