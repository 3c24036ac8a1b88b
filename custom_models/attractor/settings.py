"""The network's settings. The defaults are those of the preset `ring`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from rayexp.settings import Seed, Settings, Share, Weight

WindowName = Literal[
    "mean",
    "tail",
    "late",
    "early",
    "mid",
    "impulseOnly",
    "meanNoImpulse",
    "tailNoImpulse",
    "lateNoImpulse",
]
_SPELLINGS = {name.lower(): name for name in get_args(WindowName)}
Window = Annotated[
    WindowName, BeforeValidator(lambda name: _SPELLINGS.get(str(name).replace("_", ""), name))
]
Topology = Literal["ring", "snake"]
Level = Annotated[float, Field(ge=0.001, le=1000)]
Duration = Annotated[int, Field(ge=0, le=2000)]
Repeats = Annotated[int, Field(ge=1, le=10**6)]

_SHORT_WINDOW = 6
_PUBLISHED_ONLY = "phase_a", "rehearsal"


class NetworkSettings(Settings):
    topology: Topology = "ring"
    cues: Topology = "ring"
    symbols: int = Field(default=10, ge=4, le=64)
    radius: Annotated[float, Field(ge=1, le=10**4)] | None = 30
    kernel_width: Annotated[float, Field(ge=0.5, le=1000)] | None = 5
    folds: int = Field(default=2, ge=0, le=16)
    long_range: Share = 0
    noise: float = Field(default=0.1, ge=0, le=10)

    @model_validator(mode="after")
    def _edges_have_somewhere_to_go(self) -> Self:
        if self.long_range and self.radius is None:
            raise ValueError(
                "network.long_range has no effect while network.radius=null joins every pair of "
                "neurons: set a radius, such as 30"
            )
        return self


class Dynamics(Settings):
    k_inhib: Weight
    v_th: Level
    alpha: Share
    w_in: Level
    w_attr: Level


class PhysicsSettings(Dynamics):
    k_inhib: Weight = 20
    v_th: Level = 0.8
    alpha: Share = 0.9
    w_in: Level = 1
    w_attr: Level = 4.5
    w_next: Weight = 2.5
    activity: Literal["spike", "ema_spike", "ema_voltage"] = "ema_spike"
    beta: float = Field(default=0.2, ge=0.001, le=1)


class PhaseASettings(Dynamics):
    k_inhib: Weight = 8
    v_th: Level = 1.6
    alpha: Share = 0.95
    w_in: Level = 3
    w_attr: Level = 1
    snapshot: Path | None = None


class RehearsalSettings(Dynamics):
    k_inhib: Weight = 6.69
    v_th: Level = 1.8
    alpha: Share = 0.97
    w_in: Level = 3
    w_attr: Level = 1.5


class TransitionSettings(Settings):
    settle_steps: Duration = 30
    gate_steps: int = Field(default=10, ge=1, le=2000)
    free_steps: Duration = 30
    tail_steps: int = Field(default=10, ge=1, le=4000)
    eval_window: Window = "tailNoImpulse"
    learn_window: Window = "tailNoImpulse"
    exclude_first: Duration = 8
    displacement: Weight = 0

    @property
    def horizon(self) -> int:
        return self.gate_steps + self.free_steps

    def span(self, window: str) -> tuple[int, int]:
        """A window's first step and the one after its last, from the opening of the gate."""
        end, middle = self.horizon, self.horizon // 2
        first, last = {
            "mean": (0, end),
            "tail": (end - self.tail_steps, end),
            "late": (end - _SHORT_WINDOW, end),
            "early": (0, _SHORT_WINDOW),
            "mid": (middle - _SHORT_WINDOW // 2, middle + _SHORT_WINDOW // 2),
            "impulseOnly": (0, 1),
        }[window.removesuffix("NoImpulse")]
        return max(first, self.exclude_first if window.endswith("NoImpulse") else 0), min(last, end)

    @model_validator(mode="after")
    def _windows_fit(self) -> Self:
        steps = f"transition.gate_steps + transition.free_steps, which is {self.horizon}"
        if self.tail_steps > self.horizon:
            raise ValueError(f"transition.tail_steps={self.tail_steps} can't exceed {steps}")
        if not all(range(*self.span(name)) for name in (self.eval_window, self.learn_window)):
            raise ValueError(f"transition.exclude_first={self.exclude_first} must be below {steps}")
        return self


class ControllerSettings(Settings):
    kind: Literal["standard", "bg"] = "standard"
    epsilon: Share = 0.05
    temperature: Level = 1
    wait_steps: Duration = 5
    sample_actions: bool = True


class TrainingSettings(Settings):
    counting: bool = False
    directions: Literal["forward", "sequential", "joint"] = "forward"
    counts: Repeats = 12_000
    transitions: Repeats = 5000
    walk_length: int = Field(default=12, ge=1, le=1000)
    eta_attr: Share = 0.01
    eta_trans: Share = 0.01
    eta_out: Share = 0

    @property
    def gates(self) -> int:
        return 1 if self.directions == "forward" else 2


class TestSettings(Settings):
    repeats: int = Field(default=50, ge=1, le=10**4)
    free_steps: int = Field(default=1200, ge=300, le=10**6)
    counts: int = Field(default=100, ge=1, le=10**5)


class AttractorSettings(Settings):
    seed: Seed = 0
    protocol: Literal["attractor", "published"] = "attractor"
    network: NetworkSettings = NetworkSettings()
    physics: PhysicsSettings = PhysicsSettings()
    transition: TransitionSettings = TransitionSettings()
    controller: ControllerSettings = ControllerSettings()
    training: TrainingSettings = TrainingSettings()
    test: TestSettings = TestSettings()
    phase_a: PhaseASettings = PhaseASettings()
    rehearsal: RehearsalSettings = RehearsalSettings()

    @property
    def published(self) -> bool:
        return self.protocol == "published"

    @property
    def unused(self) -> set[str]:
        return set() if self.published else set(_PUBLISHED_ONLY)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A checked copy, with new values under dotted keys."""
        values = self.model_dump()
        for key, value in changes.items():
            section, _, leaf = key.rpartition(".")
            (values[section] if section else values)[leaf] = value
        return self.model_validate(values)

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.published:
            return self
        unused = [
            f"{name}.*"
            for name in _PUBLISHED_ONLY
            if getattr(self, name) != type(self).model_fields[name].default
        ]
        for key in unused + ["training.eta_out"] * bool(self.training.eta_out):
            raise ValueError(
                f"{key} has no effect with protocol=attractor: remove it, or start from the preset "
                f"{self.network.topology}-published"
            )
        return self
