"""Spiking attractor networks that learn to count: `rayexp can`, as Python functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayexp.can.commands import load_network, megatune, table, train

__all__ = ["load_network", "megatune", "table", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rayexp.can' has no attribute {name!r}")
    return getattr(import_module("rayexp.can.commands"), name)
