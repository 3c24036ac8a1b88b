"""The settings of `rayexp can`, from a preset, a YAML file or a megatuner's JSON file."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from rayexp.can.best_file import best_layers
from rayexp.errors import InputError
from rayexp.loading import CAN_PRESETS, flatten, layers, presets, read_json, resolve
from rayexp.settings import Settings, Workers
from rayexp.tuning.settings import SEARCHED, MegatuneSettings

PAPER = "paper"  # the source that stands for every published preset, in `can table`
PAPER_PRESETS = "ring-published-40", "snake-published-40", "ring-published", "snake-published"


class TableSettings(Settings):
    seeds: int = Field(default=5, ge=1, le=1000)


class CanConfig(MegatuneSettings):
    workers: Workers | None = None
    device: str = "cpu"
    table: TableSettings = TableSettings()

    @field_validator("device")
    @classmethod
    def _is_a_cpu(cls, device: str) -> str:
        if device != "cpu":
            raise ValueError(f"device={device}: the attractor network runs only with device=cpu")
        return device

    @model_validator(mode="after")
    def _snapshot_has_its_own_wiring(self) -> Self:
        if self.phase_a.snapshot and (self.network.radius or self.network.kernel_width):
            raise ValueError(
                "phase_a.snapshot has its own all-to-all weights: set network.radius and "
                "network.kernel_width to null"
            )
        return self


def can_config(source: str, overrides: Mapping[str, Any]) -> CanConfig:
    known, path = presets(CAN_PRESETS), Path(source).expanduser()
    if source.lower() in presets():
        raise InputError(f"{source} is a policy's preset. Run: rayexp train {source}")
    if path.suffix.lower() == ".json" and path.exists():
        given = read_json(path)
        if any(key.startswith("phasebc.") for key in given):
            found = best_layers(path, given, lambda name: layers(name, known))
            return resolve(CanConfig, *found, overrides)
    return resolve(CanConfig, *layers(source, known), overrides)


def refuse_unused(overrides: Mapping[str, Any] | None, reasons: Mapping[str, str]) -> None:
    """`reasons` says why a command has no use for a key, or for a section."""
    for key in flatten(overrides or {}):
        if reason := reasons.get(key) or reasons.get(key.partition(".")[0]):
            raise InputError(f"{key} has no effect here: {reason}.")


def check_train(config: CanConfig, overrides: Mapping[str, Any] | None) -> None:
    unused = {"search": "it is for rayexp can megatune", "table": "it is for rayexp can table"}
    for keys, needs, met in (
        (SEARCHED["controller"], "controller.kind=bg", config.controller.kind == "bg"),
        (["training.counts"], "training.counting=true", config.training.counting),
        (
            ["training.walk_length"],
            "training.directions=joint",
            config.training.directions == "joint",
        ),
        (["network.folds"], "network.topology=snake", config.network.topology == "snake"),
    ):
        unused |= dict.fromkeys(() if met else keys, f"it needs {needs}")
    refuse_unused(overrides, unused)


def check_search(config: CanConfig, overrides: Mapping[str, Any] | None) -> None:
    """Refuse a search that could give no winner, or that would override what was typed."""
    unused = {"table": "it is for rayexp can table"}
    unused["training.counting"] = "the winner is verified with and without counting"
    try:
        axes = {stage: config.axes(stage) for stage in SEARCHED}
    except ValueError as error:
        raise InputError(f"{error}.") from None
    for key in (key for stage in axes.values() for key in stage):
        name = f"search.{key.partition('.')[2]}"
        unused[key] = f"it is searched. Set {name} to fix it, or to null to use this value"
    if config.controller.kind != "bg":
        for name in ("controller_candidates", "controller_trials", *axes["controller"]):
            unused[f"search.{name.rpartition('.')[2]}"] = "it needs controller.kind=bg"
    if config.published:
        unused["search.window_seeds"] = "the published protocol scores a candidate once"
        if not config.phase_a.snapshot:
            searched = [name for name in type(config.phase_a).model_fields if name != "snapshot"]
            unused |= {f"phase_a.{name}": "Phase A's grid chooses it" for name in searched}
    refuse_unused(overrides, unused)

    windows = {key: axis.values for key, axis in axes["windows"].items() if key.endswith("window")}
    pairs = (dict(zip(windows, names, strict=True)) for names in product(*windows.values()))
    broken = [config.forbids(pair) for pair in pairs]
    if all(broken):
        raise InputError(f"No candidate would meet the megatuner's constraints: {broken[0]}.")
