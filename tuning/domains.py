"""Tune's search spaces as text, such as `loguniform(0.01, 0.2)`, and points drawn from them."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import yaml

from rayexp.errors import InputError, suggest

_LISTS = "choice", "grid_search"
KINDS = (
    *_LISTS,
    *("uniform", "quniform", "loguniform", "qloguniform", "randn", "qrandn"),
    *("randint", "qrandint", "lograndint", "qlograndint", "sample_from"),
)
_CALL = re.compile(r"\s*(?:tune\.)?(\w+)\s*\((.*)\)\s*", re.IGNORECASE | re.DOTALL)
_BEGUN = re.compile(rf"\s*(?:tune\.)?(?:{'|'.join(KINDS)})\s*\(", re.IGNORECASE)


def is_domain(value: Any) -> bool:
    """Whether it is one of Tune's objects, its text, or a mapping such as `{choice: [1, 2]}`."""
    if isinstance(value, str):
        return bool(_CALL.fullmatch(value) or _BEGUN.match(value))
    if isinstance(value, Mapping):
        return len(value) == 1 and next(iter(value)) in KINDS
    return hasattr(value, "get_sampler")


def as_text(key: str, domain: Any) -> str:
    """The same for each way of giving the same domain."""
    kind, arguments = _parts(key, domain)
    return f"{kind}({json.dumps(arguments, ensure_ascii=False)[1:-1]})"


def as_tune(key: str, text: str) -> Any:
    from ray import tune

    kind, arguments = _parts(key, text)
    if kind == "sample_from":
        raise InputError(f"{key}: sample_from takes a function, so it works only from Python.")
    try:
        domain = getattr(tune, kind)(*([arguments] if kind in _LISTS else arguments))
        if kind not in _LISTS:
            if domain.lower > domain.upper:
                raise ValueError("its lower end is above its upper end")
            domain.sample(random_state=np.random.default_rng(0))
    except (ArithmeticError, AssertionError, TypeError, ValueError) as error:
        raise InputError(f"{key}={text}: {error}") from None
    return domain


def grid_size(space: Mapping[str, str]) -> int:
    parts = [_parts(key, text) for key, text in space.items()]
    return math.prod(len(values) for kind, values in parts if kind == "grid_search")


def draw(
    space: Mapping[str, Any], fixed: Mapping[str, Any], samples: int, seed: int
) -> list[dict[str, Any]]:
    """As Tune does: each sample is a whole grid. `sample_from` can read the `fixed` values too."""
    from ray.tune.search.variant_generator import generate_variants

    random = np.random.default_rng(seed)
    whole = {**{key: scalar(value) for key, value in fixed.items()}, **space}
    return [
        {key: scalar(point[key]) for key in space}
        for _ in range(samples)
        for _, point in generate_variants(whole, random_state=random)
    ]


def scalar(value: Any) -> Any:
    """A number, truth value or None if it reads as one, and else text."""
    text = str(value).strip()
    with suppress(ValueError):
        read = json.loads(text.lower().replace("none", "null"), parse_constant=int)
        if not isinstance(read, list | dict):
            return read
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return text


def _parts(key: str, domain: Any) -> tuple[str, list[Any]]:
    if isinstance(domain, Mapping):
        ((kind, given),) = domain.items()
    elif call := isinstance(domain, str) and _CALL.fullmatch(domain):
        kind = call[1].lower()
        try:
            given = yaml.load(f"[{call[2]}]", yaml.BaseLoader)
        except yaml.YAMLError:
            raise InputError(f"{key}={domain}: expected values between commas.") from None
        given = given[0] if len(given) == 1 and isinstance(given[0], list) else given
    elif isinstance(domain, str):
        raise InputError(f"{key}={domain} must end with its closing bracket.")
    else:
        kind, given = _of_object(domain)
    if kind not in KINDS:
        raise InputError(f"{key}: Tune has no search space {kind}. {suggest(kind, KINDS)}")
    if isinstance(given, str) or not np.iterable(given):
        raise InputError(f"{key}: {kind} takes a list, such as [1, 2].")
    if any(isinstance(value, list | tuple | Mapping) for value in given):
        raise InputError(f"{key}: {kind} takes single values.")
    arguments = [scalar(value) for value in given]
    if kind in _LISTS and not arguments:
        raise InputError(f"{key}: {kind} needs at least one value.")
    if kind not in _LISTS and not all(isinstance(value, int | float) for value in arguments):
        raise InputError(f"{key}: {kind} takes numbers, between commas.")
    return kind, arguments


def _of_object(domain: Any) -> tuple[str, list[Any]]:
    from ray.tune.search import sample

    sampler = domain.get_sampler()
    if isinstance(domain, sample.Function):
        return "sample_from", []
    if isinstance(domain, sample.Categorical):
        return "grid_search" if domain.is_grid() else "choice", domain.categories
    prefix, step = "", []
    if isinstance(sampler, sample.Quantized):
        prefix, step, sampler = "q", [sampler.q], sampler.sampler
    if isinstance(sampler, sample.Normal):
        return f"{prefix}randn", [sampler.mean, sampler.sd, *step]
    prefix += "log" if isinstance(sampler, sample.LogUniform) else ""
    kind = "randint" if isinstance(domain, sample.Integer) else "uniform"
    return prefix + kind, [domain.lower, domain.upper, *step]
