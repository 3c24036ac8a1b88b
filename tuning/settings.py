"""What the megatuner searches, and how hard. The defaults are those of the preset `ring`."""

from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any

from pydantic import Field, ValidationError

from rayexp.custom_models.attractor.settings import AttractorSettings, Repeats
from rayexp.settings import Settings
from rayexp.tuning.space import MAX_CHOICES, Axis, AxisText

MAX_CANDIDATES = 10**5
Few = Annotated[int, Field(ge=1, le=1000)]
Many = Annotated[int, Field(ge=1, le=MAX_CANDIDATES)]

# The settings that each stage varies. Each has an axis of the same name under `search`.
SEARCHED = {
    "physics": (
        *(f"physics.{name}" for name in ("k_inhib", "v_th", "alpha", "w_in", "w_attr", "w_next")),
        "transition.gate_steps",
        "training.eta_trans",
    ),
    "windows": ("physics.beta", "transition.eval_window", "transition.learn_window"),
    "controller": tuple(
        f"controller.{name}" for name in ("epsilon", "temperature", "wait_steps", "sample_actions")
    ),
}


class SearchSettings(Settings):
    k_inhib: AxisText | None = AxisText("2..32")
    v_th: AxisText | None = AxisText("0.5..1.5")
    alpha: AxisText | None = AxisText("0.85..0.98")
    w_in: AxisText | None = AxisText("0.5..6")
    w_attr: AxisText | None = AxisText("0.5..6")
    w_next: AxisText | None = AxisText("0.5..6")
    gate_steps: AxisText | None = AxisText("5..120")
    eta_trans: AxisText | None = None
    beta: AxisText | None = None
    eval_window: AxisText | None = None
    learn_window: AxisText | None = None
    epsilon: AxisText | None = AxisText("0.01, 0.02, 0.05, 0.1")
    temperature: AxisText | None = AxisText("0.8, 0.9, 1, 1.2, 1.4")
    wait_steps: AxisText | None = AxisText("2, 5, 10, 20")
    sample_actions: AxisText | None = AxisText("true, false")
    allow_impulse: bool = False
    candidates: Many = 3000
    guardrail_trials: Repeats = 20
    physics_trials: Repeats = 500
    physics_keep: Few = 16
    window_variants: int = Field(default=90, ge=1, le=100)
    window_trials: Repeats = 5000
    window_seeds: int = Field(default=5, ge=1, le=100)
    controller_candidates: Many = 24
    controller_trials: Repeats = 5000
    finalists: Few = 3
    probe_seeds: int = Field(default=5, ge=1, le=100)
    tracked: int = Field(default=25, ge=0, le=10**4)


class MegatuneSettings(AttractorSettings):
    search: SearchSettings = SearchSettings()

    @property
    def plain(self) -> AttractorSettings:
        """Only the network's own settings."""
        return AttractorSettings(
            **{key: getattr(self, key) for key in AttractorSettings.model_fields}
        )

    def axes(self, stage: str) -> dict[str, Axis]:
        """A stage's axes by setting, with each value checked as that setting's."""
        texts = {key: getattr(self.search, key.partition(".")[2]) for key in SEARCHED[stage]}
        return {key: self._axis(key, text) for key, text in texts.items() if text is not None}

    def _axis(self, key: str, text: str) -> Axis:
        typed, name = Axis.parse(text), f"search.{key.partition('.')[2]}={text}"
        if not 1 <= len(typed.values) <= MAX_CHOICES:
            raise ValueError(f"{name} must be a range such as 2..32, or 1 to {MAX_CHOICES} choices")
        try:
            values = [value_of(self.plain.changed({key: value}), key) for value in typed.values]
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"{name}: {problem}") from None
        if typed.is_range and (isinstance(values[0], bool) or values[0] >= values[1]):
            raise ValueError(f"{name} must be a range from a lower number to a higher")
        return Axis(tuple(dict.fromkeys(values)), typed.is_range)

    def forbids(self, changes: Mapping[str, Any]) -> str | None:
        """The hard constraint that a candidate breaks, if any."""
        timing = self.transition
        scored = changes.get("transition.eval_window", timing.eval_window)
        if scored != changes.get("transition.learn_window", timing.learn_window):
            return "transition.eval_window and transition.learn_window must match"
        if not (
            self.search.allow_impulse or (scored.endswith("NoImpulse") and timing.exclude_first)
        ):
            return (
                "transition.eval_window must be a NoImpulse window, with transition.exclude_first "
                "of 1 or more, unless search.allow_impulse=true"
            )
        return None


def value_of(settings: Settings, key: str) -> Any:
    return reduce(getattr, key.split("."), settings)
