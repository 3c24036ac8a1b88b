"""`megatune_best_<topology>.json`, in the format of the paper's reference implementation."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.errors import InputError, suggest
from rayexp.loading import dump, flatten
from rayexp.tuning.settings import value_of

Layer = Mapping[str, Any]

_KEYS = {
    "phaseBC": {
        "k_inhib": "physics.k_inhib",
        "v_th": "physics.v_th",
        "alpha": "physics.alpha",
        "wInRowNorm": "physics.w_in",
        "wAttrRowNorm": "physics.w_attr",
        "etaTrans": "training.eta_trans",
        "tTrans": "transition.gate_steps",
        "tailLen": "transition.tail_steps",
    },
    "semantics": {
        "evalWindow": "transition.eval_window",
        "learnWindow": "transition.learn_window",
        "excludeFirstK": "transition.exclude_first",
        "activityMode": "physics.activity",
        "activityAlpha": "physics.beta",
    },
    "bg": {
        "epsilon": "controller.epsilon",
        "temperature": "controller.temperature",
        "waitSteps": "controller.wait_steps",
        "sampleActions": "controller.sample_actions",
    },
}
_SETTINGS = flatten(_KEYS)
_RECORDS = "scores", "trials", "evaluatedtrials", "seed", "semantics.settlewindow"
_OURS = "rayexp"  # the settings that the format has no place for


def best_content(
    settings: AttractorSettings, scores: Mapping[str, float | None], trials: int, evaluated: int
) -> dict[str, Any]:
    content: dict[str, Any] = {"topology": settings.network.topology}
    for section, keys in _KEYS.items():
        if section != "bg" or settings.controller.kind == "bg":
            content[section] = {name: value_of(settings, key) for name, key in keys.items()}
    written = {"network.topology", *(key for name in _KEYS for key in _KEYS[name].values())}
    if "bg" not in content:
        written -= set(_KEYS["bg"].values())
    content["semantics"]["settleWindow"] = (
        "tail" if settings.transition.eval_window == "mean" else "late"
    )
    rest = {key: value for key, value in flatten(dump(settings)).items() if key not in written}
    records = {"trials": trials, "evaluatedTrials": evaluated, "seed": settings.seed}
    return content | {"scores": dict(scores), **records, _OURS: rest}


def best_layers(path: Path, given: Layer, preset: Callable[[str], list[Layer]]) -> list[Layer]:
    """The file's flattened content as settings, after those of the preset that it implies."""
    topology = str(given.get("topology")).lower()
    if topology not in ("ring", "snake"):
        raise InputError(f"{path}: topology must be ring or snake, not {given.get('topology')}.")
    settings: dict[str, Any] = {"network.topology": topology}
    ours = {}
    for key, value in given.items():
        section, _, leaf = key.partition(".")
        if key in _SETTINGS:
            settings[_SETTINGS[key]] = value
        elif section == _OURS:
            ours[leaf] = value
        elif value is not None and not {key, section} & {"topology", *_RECORDS}:
            raise InputError(f"{path}: unknown key {key}. {suggest(key, _SETTINGS)}")
    for section in "phaseBC", "semantics":
        for name in (name for name, key in _KEYS[section].items() if key not in settings):
            raise InputError(f"{path} lacks {section}.{name}.")
    if any(key.startswith("controller.") for key in settings):
        settings["controller.kind"] = "bg"
    name = topology
    if ours.get("protocol", "published") == "published":
        name += "-published-40" if settings["transition.gate_steps"] == 40 else "-published"
    return [*preset(name), ours, settings]
