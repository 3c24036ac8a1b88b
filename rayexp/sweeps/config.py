"""A sweep's settings: a run's, of which some are search spaces, and its own."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from rayexp.can.config import CanConfig, check_train
from rayexp.config import TrainConfig
from rayexp.errors import InputError, suggest
from rayexp.loading import CAN_PRESETS, keys_of, layers, presets, resolve
from rayexp.references import name_of
from rayexp.settings import GpuShare, Seed, Settings, Workers
from rayexp.tuning.domains import as_text, grid_size, is_domain, scalar

MAX_RUNS = 10_000
POINTS_FILE = "results/points.json"
_FIXED = "device", "ppo.learners"  # they decide where a run is placed


class Options(Settings):
    trains: Literal["policy", "attractor"] = "policy"
    metric: str | None = None
    mode: Literal["max", "min"] = "max"
    num_samples: int = Field(default=1, ge=1, le=MAX_RUNS)
    seeds: int = Field(default=1, ge=1, le=1000)
    search_alg: Literal["random", "optuna"] = "random"
    scheduler: Literal["asha"] | None = None
    seed: Seed = 0
    workers: Workers | None = None
    gpus_per_worker: GpuShare | None = None


class SweepConfig(Options):
    """`functions` has the space's `sample_from` objects, which no file can hold."""

    fixed: dict[str, Any]
    space: dict[str, str]
    analysis: dict[str, Any]
    functions: dict[str, Any]

    def in_effect(self, **options: Any) -> dict[str, Any]:
        own = self.model_dump(include=set(Options.model_fields), **options)
        analysis = {f"analysis.{key}": value for key, value in self.analysis.items()}
        return own | self.space | self.fixed | analysis

    @property
    def points(self) -> int:
        return self.num_samples * grid_size(self.space)

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    def run_config(self, values: Mapping[str, Any], repeat: int = 0) -> TrainConfig | CanConfig:
        """Each run has one worker of the sweep's, so it has none of its own."""
        own = {"seed": (self.seed + repeat) % 2**63, "workers": 0}
        if self.trains == "policy":
            return resolve(TrainConfig, self.fixed, own, values)
        check_train(config := resolve(CanConfig, self.fixed, own, values), values)
        return config


def sweep_config(source: str, overrides: Mapping[str, Any]) -> SweepConfig:
    marked = {name: {"trains": "attractor"} for name in presets(CAN_PRESETS)}
    return from_layers(*layers(source, presets() | presets(CAN_PRESETS), marked), overrides)


def from_layers(*given: Mapping[str, Any]) -> SweepConfig:
    """Later layers win."""
    flat: dict[str, Any] = {}
    for layer in given:
        flat |= flat_settings(layer)
    varied = {key: flat.pop(key) for key in list(flat) if is_domain(flat[key])}
    own = {key: flat.pop(key) for key in Options.model_fields if key in flat}
    options = resolve(Options, own)
    of_analysis = [key for key in flat if key.startswith("analysis.")]
    analysis = {key.partition(".")[2]: _value(key, flat.pop(key)) for key in of_analysis}

    known = keys_of(TrainConfig if options.trains == "policy" else CanConfig)
    for key in varied:
        if key in _FIXED or (key in Options.model_fields and key != "seed"):
            raise InputError(f"{key} can't be swept. Give it one value.")
    for key in sorted((varied | flat).keys() - known):
        raise InputError(f"Unknown key {key}. {suggest(key, [*known, *Options.model_fields])}")
    space = {key: as_text(key, domain) for key, domain in varied.items()}
    config = SweepConfig(
        **dict(options),
        fixed={key: _value(key, value) for key, value in flat.items()},
        space=space,
        analysis=analysis,
        functions={key: varied[key] for key in space if hasattr(varied[key], "func")},
    )
    _check(config)
    return config


def _check(config: SweepConfig) -> None:
    runs, cuda = config.points * config.seeds, str(config.fixed.get("device")).lower() == "cuda"
    for broken, message in (
        (runs > MAX_RUNS, f"{runs:,} runs are over a sweep's limit of {MAX_RUNS:,}"),
        (
            not config.space and (config.seeds == 1 or config.num_samples > 1),
            "Nothing is swept. Give a key a search space, as in es.sigma: loguniform(0.01, 0.2); "
            "or set seeds, and not num_samples",
        ),
        ("seed" in config.space and config.seeds > 1, "Sweep seed, or set seeds, but not both"),
        (
            config.scheduler and config.trains == "attractor",
            "An attractor network trains in one go, so scheduler=asha can't stop it early",
        ),
        (
            config.gpus_per_worker and not cuda,
            "gpus_per_worker has no effect with device=cpu: remove it",
        ),
        (
            config.fixed.get("ppo.learners", 1) != 1,
            "Each run of a sweep has one worker, so ppo.learners must be 1",
        ),
    ):
        if broken:
            raise InputError(f"{message}.")


def flat_settings(layer: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in _entries(layer):
        if key in flat:
            raise InputError(f"{key} is set twice; keep one.")
        flat[key] = value
    return flat


def _entries(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A section named `space` is allowed, and means nothing."""
    for name, value in section.items():
        key = f"{prefix}{name}".strip().lower().removeprefix("space.")
        outer, _, last = key.rpartition(".")
        if isinstance(value, Mapping) and not is_domain(value):
            yield from _entries(value, f"{key}.")
        elif outer and is_domain({last: value}):
            yield outer, {last: value}
        else:
            yield key, value


def _value(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple | set):
        if key.startswith("search."):
            return ", ".join(map(str, value))
        raise InputError(f"{key} is a list. Write grid_search(...) or choice(...) around it.")
    if key == "phase_a.snapshot" and scalar(value) is not None:
        return str(Path(value).expanduser().resolve())
    return name_of(value) if callable(value) else scalar(value)
