"""The settings of a task and of training. `docs/configuration.md` explains them."""

from operator import attrgetter
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from rayexp.envs.games import Game, Mode
from rayexp.references import Named
from rayexp.settings import Count, GpuShare, Positive, Seed, Settings, Share, Weight, Workers

CORES = "rnn", "gru", "lstm", "mamba"
MAX_BATCH_STEPS = 2**24
MAX_MINIBATCH_VALUES = 2**30
MAX_BATCH_FRAMES, MAX_MINIBATCH_FRAMES = 2**17, 2**13
MAX_GAMES_AT_ONCE = 1024
_TASKS = {"maze": "the grid maze", "procgen": "Procgen", "gym": "a Gymnasium environment"}
_STARTS = {"maze": "maze", "procgen": "coinrun", "gym": "cartpole"}  # of presets' names
ON_MAZE, ON_PROCGEN, ON_GYM, ON_OTHERS = ("maze",), ("procgen",), ("gym",), ("procgen", "gym")


class MazeSettings(Settings):
    size: int = Field(default=10, ge=3, le=62)
    wall_density: float = Field(default=0.3, ge=0, le=0.6)
    timeout: Count = 300
    feedback: bool = True


class ProcgenSettings(Settings):
    game: Game
    mode: Mode = "easy"
    timeout: Count | None = None
    feedback: bool = True


class GymSettings(Settings):
    id: Named
    timeout: int | None = Field(default=None, ge=1, le=10**5)
    feedback: bool = True
    memory: Literal["kept", "cleared"] = "kept"
    solved: Literal["any", "terminated", "truncated", "rewarded", "success"] = "any"
    position: Named | None = None


EnvSettings = MazeSettings | ProcgenSettings | GymSettings
_KINDS: dict[str, type[Settings]] = {
    "maze": MazeSettings,
    "procgen": ProcgenSettings,
    "gym": GymSettings,
}


class ModelSettings(Settings):
    core: Named = "gru"
    hidden_size: int = Field(default=128, ge=1, le=2048)
    vision: Literal["small", "impala"] = "small"
    encoder_size: int = Field(default=0, ge=0, le=2048)
    memory_bias: float = Field(default=0.0, ge=-20, le=20)
    symmetric: bool = False

    @field_validator("core")
    @classmethod
    def _core_is_known(cls, core: str) -> str:
        if core not in CORES and ":" not in core:
            raise PydanticCustomError("core", "must be rnn, gru, lstm, mamba, or module:Class")
        return core

    @model_validator(mode="after")
    def _options_fit_the_core(self) -> Self:
        if self.core not in CORES and (self.memory_bias or self.symmetric):
            raise ValueError("your own core needs model.memory_bias=0 and model.symmetric=false")
        if self.memory_bias and self.core == "mamba":
            raise ValueError(
                f"model.memory_bias has no effect with model.core={self.core}: set it to 0"
            )
        if self.core == "rnn" and not 0 <= self.memory_bias <= 1:
            raise ValueError(
                f"model.memory_bias={self.memory_bias} must be from 0 to 1 with model.core=rnn"
            )
        if self.symmetric and (self.hidden_size % 4 or self.encoder_size % 4):
            raise ValueError(
                f"model.hidden_size={self.hidden_size} and model.encoder_size={self.encoder_size} "
                "must be multiples of 4, or else set model.symmetric=false"
            )
        return self


class StopSettings(Settings):
    iterations: Count | None = None
    minutes: Positive | None = None


class ScoringSettings(Settings):
    levels: int = Field(default=500, ge=1, le=2**20)
    episodes: int = Field(default=3, ge=1, le=1000)
    validation_levels: int = Field(default=64, ge=1, le=2**20)


class CurriculumSettings(Settings):
    first_size: int | None = Field(default=None, ge=3, le=62)
    iterations: Count = 1000


class Annealed(Settings):
    anneal_iterations: Count = 1000

    def annealed(self, start: float, final_share: float, iteration: int) -> float:
        """A value that moves linearly from `start` to `final_share` of it, and then stays."""
        return start * (1 - (1 - final_share) * min(iteration / self.anneal_iterations, 1))


class PPOSettings(Annealed):
    trials: int = Field(default=128, ge=1, le=2**16)
    trial_steps: int = Field(default=256, ge=2, le=2**16)
    episodes: int = Field(default=2, ge=1, le=2**16)
    sequence_length: int | None = Field(default=None, ge=2)
    epochs: int = Field(default=1, ge=1, le=1000)
    minibatches: Count = 4
    learning_rate: Positive = 5e-3
    recurrent_share: Share = 1
    entropy: Weight = 0.03
    final_share: Share = 0.01
    reward_scale: Positive = 0.1
    gamma: Share = 0.985
    gae_lambda: Share = 0.95
    clip: Positive = 0.2
    value_weight: Weight = 0.5
    max_gradient_norm: Positive = 0.5
    learners: int = Field(default=1, ge=1, le=64)

    @property
    def length(self) -> int:
        """The steps that a gradient flows back through."""
        return self.sequence_length or self.trial_steps

    @property
    def batch_steps(self) -> int:
        return self.trials * self.trial_steps

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        batch = f"ppo.trials={self.trials} of ppo.trial_steps={self.trial_steps}"
        if self.batch_steps > MAX_BATCH_STEPS:
            raise ValueError(f"{batch} is over the limit of {MAX_BATCH_STEPS:,} steps in a batch")
        if self.trial_steps % self.length:
            raise ValueError(
                f"ppo.sequence_length={self.length} must divide ppo.trial_steps={self.trial_steps}"
            )
        sequences = self.batch_steps // self.length
        if self.learners > 1 and (
            self.trials % self.learners or sequences // self.minibatches % self.learners
        ):
            raise ValueError(
                f"ppo.learners={self.learners} must divide ppo.trials={self.trials}, and the "
                f"{sequences // self.minibatches} sequences of a minibatch"
            )
        if sequences % self.minibatches:
            raise ValueError(
                f"ppo.minibatches={self.minibatches} must divide the {sequences} sequences of "
                f"ppo.sequence_length={self.length} in {batch}"
            )
        return self


class ESSettings(Annealed):
    population: int = Field(default=256, ge=2, le=2**20)
    trials: int = Field(default=16, ge=1, le=4096)
    trial_steps: int = Field(default=200, ge=1, le=2**20)
    episodes: int | None = Field(default=4, ge=1, le=2**20)
    patience: Count | None = 60
    fitness: Literal["adaptation", "last_episode"] = "adaptation"
    sigma: Positive = 0.05
    sigma_final_share: float = Field(default=0.5, gt=0, le=1)
    learning_rate: Positive = 0.02
    final_share: Share = 0.1
    fixed_point: bool = True

    @model_validator(mode="after")
    def _members_come_in_pairs(self) -> Self:
        if self.population % 2:
            raise ValueError(f"es.population={self.population} must be even: members are mirrored")
        return self


class Shared(Settings):
    seed: Seed = 0
    workers: Workers | None = None
    device: str = Field(default="cpu", pattern=r"^(cpu|cuda)$")
    gpus_per_worker: GpuShare | None = None
    env: EnvSettings = MazeSettings()
    only_for: ClassVar[dict[str, tuple[str, ...]]] = {}  # the tasks on which a key has an effect

    @property
    def task(self) -> str:
        return next(task for task, kind in _KINDS.items() if isinstance(self.env, kind))

    @property
    def maze(self) -> bool:
        return isinstance(self.env, MazeSettings)

    @property
    def gym(self) -> GymSettings | None:
        return self.env if isinstance(self.env, GymSettings) else None

    @property
    def game(self) -> Game | None:
        """The Procgen game, or None on another task."""
        return self.env.game if isinstance(self.env, ProcgenSettings) else None

    @property
    def unused(self) -> set[str]:
        return {key for key, tasks in self.only_for.items() if self.task not in tasks}

    @field_validator("env", mode="before")
    @classmethod
    def _keys_name_the_task(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = _KINDS[task := "gym" if "id" in given else "procgen" if "game" in given else "maze"]
        for key in sorted(given.keys() - kind.model_fields.keys()):
            tasks = tuple(name for name, other in _KINDS.items() if key in other.model_fields)
            raise ValueError(f"env.{key} {_elsewhere(tasks, task)}")
        try:
            return kind.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"env.{first['loc'][0]}={first['input']!r}: {first['msg']}") from None

    @model_validator(mode="after")
    def _gpus_are_used(self) -> Self:
        if self.gpus_per_worker and self.device == "cpu":
            raise ValueError("gpus_per_worker has no effect with device=cpu: remove it")
        return self

    @model_validator(mode="after")
    def _settings_fit_the_task(self) -> Self:
        defaults = self.model_construct()
        for key, tasks in self.only_for.items():
            if self.task not in tasks and attrgetter(key)(self) != attrgetter(key)(defaults):
                raise ValueError(f"{key} {_elsewhere(tasks, self.task)}")
        return self


def _elsewhere(tasks: tuple[str, ...], task: str) -> str:
    start = _STARTS[tasks[0] if task == "maze" else task]
    return (
        f"is for {' or '.join(_TASKS[name] for name in tasks)}, and has no effect on "
        f"{_TASKS[task]}: remove it, or start from a preset such as {start}-ppo-gru"
    )


class TrainConfig(Shared):
    method: Literal["ppo", "es"] = "ppo"
    model: ModelSettings = ModelSettings()
    stop: StopSettings = StopSettings()
    curriculum: CurriculumSettings = CurriculumSettings()
    checkpoint_every: Count = 100
    ppo: PPOSettings = PPOSettings()
    es: ESSettings = ESSettings()
    scoring: ScoringSettings = ScoringSettings()
    only_for: ClassVar = {
        **dict.fromkeys(("curriculum", "model.symmetric", "es.patience", "es.fitness"), ON_MAZE),
        **dict.fromkeys(("scoring", "model.vision", "ppo.episodes", "ppo.reward_scale"), ON_OTHERS),
    }

    @property
    def unused(self) -> set[str]:
        return super().unused | {"es" if self.method == "ppo" else "ppo"}

    def size_at(self, iteration: int) -> int:
        """The maze's curriculum spends equal numbers of iterations on each smaller size."""
        assert isinstance(self.env, MazeSettings)
        last, iterations = self.env.size, self.curriculum.iterations
        first = min(self.curriculum.first_size or last, last)
        return first + (last - first) * min(iteration, iterations) // iterations

    def env_at(self, iteration: int) -> EnvSettings:
        return self.env.model_copy(update={"size": self.size_at(iteration)} if self.maze else {})

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        for unused in self.unused & self.model_fields_set & {"es", "ppo"}:
            raise ValueError(
                f"{unused}.* has no effect with method={self.method}: remove those keys, "
                f"or start from the preset {_STARTS[self.task]}-{unused}-gru"
            )
        if self.stop == StopSettings():
            raise ValueError("training would never end: set stop.iterations or stop.minutes")
        for key, name in ("env.id", self.gym and self.gym.id), ("model.core", self.model.core):
            if "<" in (name or ""):
                raise ValueError(
                    f"a run must be able to import {key} again: give a function or class that is "
                    "defined at the top of a module"
                )
        if self.maze and self.es.episodes == 1:
            raise ValueError("es.episodes=1 leaves nothing to remember a maze for: raise it")
        if self.method == "ppo":
            ppo, width = self.ppo, self.model.hidden_size
            if ppo.recurrent_share != 1 and self.model.core not in CORES[:3]:
                raise ValueError(
                    "ppo.recurrent_share has no effect on Mamba or your own core: set it to 1"
                )
            if (self.workers or 0) > ppo.trials:
                raise ValueError(f"workers={self.workers} can't exceed ppo.trials={ppo.trials}")
            if ppo.learners > 1 and self.workers is not None and self.workers < ppo.learners:
                raise ValueError(
                    f"ppo.learners={ppo.learners} needs a worker for each, or workers=null"
                )
            values = ppo.batch_steps // ppo.minibatches * width
            if values * (38 if self.model.core == "mamba" else 2) > MAX_MINIBATCH_VALUES:
                raise ValueError(
                    f"a minibatch at model.hidden_size={width} is over the limit of "
                    f"{MAX_MINIBATCH_VALUES:,} state values: raise ppo.minibatches"
                )
        return self

    @model_validator(mode="after")
    def _frames_fit_in_memory(self) -> Self:
        if not self.game:
            return self
        if not self.model.encoder_size:
            raise ValueError("model.encoder_size counts a frame's features: set it, say to 128")
        batch, limits = (
            self.ppo.batch_steps,
            {"es.trials": (self.es.trials, MAX_GAMES_AT_ONCE // 2)},
        )
        if self.method == "ppo":
            limits = {
                "ppo.trials": (self.ppo.trials, MAX_GAMES_AT_ONCE),
                "ppo.trials times ppo.trial_steps": (batch, MAX_BATCH_FRAMES),
                "a minibatch's steps": (batch // self.ppo.minibatches, MAX_MINIBATCH_FRAMES),
            }
        for name, (value, limit) in limits.items():
            if value > limit:
                raise ValueError(f"{name}, at {value:,}, is over Procgen's limit of {limit:,}")
        return self
