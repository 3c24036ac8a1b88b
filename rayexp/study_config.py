"""The settings of `evaluate` and `analyze`, with their defaults and limits."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rayexp.config import ON_GYM, ON_MAZE, ON_OTHERS, ON_PROCGEN, Shared
from rayexp.settings import Count, Positive, Seed, Settings, Steps

ANALYSES = "cycles", "stability", "perturbation", "probe", "alignment", "injection", "emergence"
ACYCLIC = "fixed_points", "spectrum"  # run by default only on a Gymnasium environment
# The defaults of `analyze` on Procgen, where a new frame costs as much as 50 steps in the maze.
GAME_TIMEOUT = 200
GAME_SIZES = {
    "levels": 256,
    "cycles.max_period": 256,
    "orbits.audit_steps": 2000,
    "injection.steps": 500,
}
FEW_COMPONENTS = {"alignment.neural_components": 32, "alignment.behavior_components": 16}
# And on a Gymnasium environment, whose steps and whose policy may both be plain Python.
GYM_TIMEOUT = 1000
GYM_SIZES = {
    "levels": 64,
    "cycles.max_steps": 8000,
    "orbits.max_steps": 4000,
    "orbits.audit_steps": 2000,
    "stability.levels": 16,
    "stability.steps": 500,
    "perturbation.levels": 16,
    "perturbation.steps": 1000,
    "probe.levels": 10,
    "probe.states": 500,
    "alignment.cycles": 1000,
    **FEW_COMPONENTS,
    "injection.steps": 500,
    "emergence.levels": 256,
}


class StudyConfig(Shared):
    split: Literal["train", "validation", "test"] = "test"
    levels: int = Field(default=1024, ge=1, le=2**20)


class EvaluateConfig(StudyConfig):
    steps: Count = 1000
    episodes: int = Field(default=3, ge=1, le=1000)
    actions: Literal["sampled", "greedy"] | None = None
    only_for: ClassVar = {"steps": ON_MAZE, "episodes": ON_OTHERS, "actions": ON_OTHERS}

    @classmethod
    def like(cls, study: StudyConfig, **more: Any) -> Self:
        """On the levels of another study."""
        return cls(**{key: getattr(study, key) for key in StudyConfig.model_fields}, **more)


class CycleSettings(Settings):
    tolerance: Positive = 1e-4
    max_steps: Steps = 30_000
    max_period: int = Field(default=1024, ge=1, le=2**14)


class OrbitSettings(Settings):
    tolerance: float = Field(default=1e-5, ge=1e-11, le=1e-2)
    max_steps: Steps = 10_000
    audit_steps: Steps = 20_000
    patience: Count = 2
    unsolved: bool = False
    action_tolerance: float = Field(default=0.01, gt=0, le=1)


class Sampled(Settings):
    """An analysis of the first `levels` of the study's, which are `usual` at most unless set."""

    usual: ClassVar[int]
    levels: int | None = Field(default=None, ge=1, le=2**16)

    def count(self, study: StudyConfig) -> int:
        return self.levels or min(self.usual, study.levels)


class StabilitySettings(Sampled):
    usual = 256
    steps: Steps = 1000


class PerturbationSettings(Sampled):
    usual = 64
    kicks: int = Field(default=4, ge=1, le=256)
    size: float = Field(default=0.5, ge=1e-3, le=100)
    steps: Steps = 10_000


class ProbeSettings(Sampled):
    usual = 20
    states: int = Field(default=100_000, ge=1, le=10**8)


class AlignmentSettings(Settings):
    cycles: int = Field(default=20_000, ge=1, le=2**20)
    modes: int = Field(default=10, ge=1, le=128)
    neural_components: int = Field(default=128, ge=1, le=2048)
    behavior_components: int = Field(default=50, ge=1, le=441)
    radius: Positive = 15.0
    norm: float = Field(default=2.0, ge=1, le=16)
    rsa_samples: int = Field(default=1000, ge=10, le=4000)

    @property
    def components(self) -> tuple[int, int]:
        return self.neural_components, self.behavior_components

    @model_validator(mode="after")
    def _modes_fit_the_components(self) -> Self:
        if self.modes > min(self.components):
            raise ValueError(
                f"alignment.modes={self.modes} can't exceed alignment.neural_components="
                f"{self.neural_components} or alignment.behavior_components="
                f"{self.behavior_components}"
            )
        return self


class InjectionSettings(Sampled):
    usual = 512
    steps: Steps = 2000


class EmergenceSettings(Sampled):
    usual = 1024
    checkpoints: int = Field(default=8, ge=2, le=1000)


class FixedPointSettings(Settings):
    inputs: int = Field(default=3, ge=1, le=64)
    starts: int | None = Field(default=None, ge=1, le=4096)


class SpectrumSettings(Sampled):
    usual = 10
    steps: int = Field(default=300, ge=10, le=10**5)
    exponents: int | None = Field(default=None, ge=1, le=2**14)


class LoopSettings(Settings):
    tolerance: float = Field(default=0.2, gt=0, lt=1)


class RecordingConfig(Settings):
    seed: Seed = 0
    loops: LoopSettings = LoopSettings()
    alignment: AlignmentSettings = AlignmentSettings()

    @property
    def unused(self) -> set[str]:
        return {"alignment.cycles"}


class AnalyzeConfig(StudyConfig):
    untrained_scale: float = Field(default=1.0, gt=0, le=100)
    shards: int | None = Field(default=None, ge=1, le=10**6)
    cycles: CycleSettings = CycleSettings()
    orbits: OrbitSettings = OrbitSettings()
    stability: StabilitySettings = StabilitySettings()
    perturbation: PerturbationSettings = PerturbationSettings()
    probe: ProbeSettings = ProbeSettings()
    alignment: AlignmentSettings = AlignmentSettings()
    injection: InjectionSettings = InjectionSettings()
    emergence: EmergenceSettings = EmergenceSettings()
    fixed_points: FixedPointSettings = FixedPointSettings()
    spectrum: SpectrumSettings = SpectrumSettings()
    only_for: ClassVar = {
        "orbits.patience": ON_PROCGEN,
        "orbits.unsolved": ON_PROCGEN,
        "orbits.action_tolerance": ON_GYM,
    }
