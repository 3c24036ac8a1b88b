"""Turns presets, YAML files and overrides into checked settings, or into one clear message."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from numbers import Number
from pathlib import Path
from re import fullmatch
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from rayexp.config import CORES, MazeSettings, Shared, TrainConfig
from rayexp.errors import ConflictError, InputError, suggest
from rayexp.references import name_of
from rayexp.settings import Settings
from rayexp.tuning.space import AxisText

PRESETS = Path(__file__).parent / "presets"
CAN_PRESETS = PRESETS / "can"
MAX_FILE_BYTES = 2**16
_NAMES = "env.id", "env.position", "model.core"  # of the user's own things, so case matters
_NOTHING = "null", "none", "~"


class _Loader(yaml.BaseLoader):
    """Leaves values as text for pydantic, so that `5e-4` and `010` mean what they seem to."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        if len(mapping) < len(keys):
            raise yaml.YAMLError(f"{max(keys, key=keys.count)} is set twice; keep one")
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's settings under dotted keys."""
    return _read(path, lambda content: yaml.load(content, _Loader))


def read_json(path: Path) -> dict[str, Any]:
    return _read(path, json.loads)


def _read(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"a config file has at most {MAX_FILE_BYTES:,} bytes")
        settings = parse(content)
        if not isinstance(settings, dict):
            raise InputError("expected lines of the form `key: value`")
        return flatten(settings)
    except (OSError, yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"Can't read {path}: {error}") from None


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Put sections' values under dotted, lower-case keys."""
    flat = {}
    for name, value in settings.items():
        section = value if isinstance(value, Mapping) else {"": value}
        for leaf, entry in section.items():
            key = f"{name}.{leaf}".strip(". ").lower()
            if key in flat:
                raise InputError(f"{key} is set twice; keep one")
            flat[key] = entry
    return flat


def resolve[Config: Settings](kind: type[Config], *layers: Mapping[str, Any]) -> Config:
    """Check the settings in `layers`, of which later ones win."""
    fields = dict(_fields(kind))
    nested: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            if key not in fields:
                raise InputError(f"Unknown key {key}. {suggest(key, fields)}")
            section, _, leaf = key.rpartition(".")
            parent = nested.setdefault(section, {}) if section else nested
            parent[leaf] = _plain(key, value, fields[key])
    try:
        config = kind.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "value_error":
            raise ConflictError(f"{first['ctx']['error']}.") from None
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{key}={first['input']!r}: {first['msg']}.") from None
    if isinstance(config, Shared) and isinstance(config.env, MazeSettings):
        from rayexp.envs.maze_layouts import check_drawable

        check_drawable(config.env.size, config.env.wall_density)
        if isinstance(config, TrainConfig):
            check_drawable(config.size_at(0), config.env.wall_density)
    return config


def presets(folder: Path = PRESETS) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def layers(
    source: str | Path, known: Mapping[str, Path], implied: Mapping[str, Any] | None = None
) -> list[Mapping[str, Any]]:
    """The settings of a preset or a YAML file, after those of any `preset` that it starts from.

    `implied` has more settings for some presets, by name.
    """
    path = known.get(str(source).lower(), Path(source).expanduser())
    if not path.exists():
        raise InputError(f"No preset or file is named {source}. {suggest(str(source), known)}")
    settings = (implied or {}).get(str(source).lower(), {}) | read_yaml(path)
    if "preset" not in settings:
        return [settings]
    name = str(_plain("preset", settings.pop("preset"), FieldInfo()))
    if name not in known:
        raise InputError(f"{path}: unknown preset {name}. {suggest(name, known)}")
    return [*layers(name, known, implied), settings]


def train_config(source: str | Path, overrides: Mapping[str, Any]) -> TrainConfig:
    if str(source).lower() in presets(CAN_PRESETS) and not Path(source).exists():
        raise InputError(f"{source} is an attractor network. Run: rayexp can train {source}")
    return resolve(TrainConfig, *layers(source, presets()), overrides)


def dump(config: Settings) -> dict[str, Any]:
    """Every setting that has an effect, as `resolve` accepts it."""
    return config.in_effect(mode="json")


def keys_of(kind: type[Settings]) -> list[str]:
    return [key for key, _ in _fields(kind)]


def _fields(kind: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in kind.model_fields.items():
        if isinstance(field.default, BaseModel):
            for section in get_args(field.annotation) or [type(field.default)]:
                yield from _fields(section, f"{name}.")
        else:
            yield prefix + name, field


def _plain(key: str, value: Any, field: FieldInfo) -> Any:
    if AxisText in get_args(field.annotation) and value is not None:
        choices = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(choice, str | Number) for choice in choices):
            raise InputError(f"{key} takes a range such as 2..32, or a list of values.")
        value = ", ".join(map(str, choices))
    if isinstance(value, Mapping | list | tuple | set):
        raise InputError(f"{key} takes a single value, not a list or a section.")
    if isinstance(value, bool) and field.annotation is not bool:
        raise InputError(f"{key}={value}: this setting is not true or false.")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if key in _NAMES and callable(value):
        return name_of(value)
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if key in _NAMES and text not in (*CORES, *_NOTHING):
        return value.strip()
    if fullmatch(r"[\d]+(\.\d*)?e\+?\d{1,2}", text):
        return format(Decimal(text), "f")  # so that a count may be written 1e4
    if text in _NOTHING:
        return None
    return (
        Path(value.strip()).expanduser().resolve() if Path in get_args(field.annotation) else text
    )
