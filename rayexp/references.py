"""The user's own functions and classes, which settings name as `module:name`."""

import os
import pkgutil
import sys
from typing import Annotated, Any, Self
from uuid import uuid4

from pydantic import AfterValidator, Field

from rayexp.errors import InputError

_GIVEN: dict[str, Any] = {}


class Reference(str):
    """A name. If its object was given in Python, that goes with it to Ray's workers."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (str(self), _GIVEN.get(self))

    def __deepcopy__(self, _: Any) -> Self:
        return self


Named = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(Reference)]


def name_of(target: Any, label: str = "") -> str:
    """What can't be imported gets a name of its own, with `<` in it."""
    name = label or f"{target.__module__}:{getattr(target, '__qualname__', '<callable>')}"
    if label or "<" in name:
        name += f"<{uuid4().hex[:8]}>"
    _GIVEN[name] = target
    return name


def is_given(name: str) -> bool:
    return name in _GIVEN


def imported(key: str, name: str) -> Any:
    """The object that the setting `key` names. Its module may be in the current folder."""
    if name in _GIVEN:
        return _GIVEN[name]
    if (here := os.getcwd()) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Can't import {key}={name}: {error}. Write it as module:name, with the module "
            "installed or in the current folder. On a cluster, use rayexp submit."
        ) from None


def _arrived(name: str, target: Any) -> Reference:
    if target is not None:
        _GIVEN[name] = target
    return Reference(name)
