"""Train recurrent networks on Ray, and test whether their memory is a real attractor."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rayexp.errors import InputError, SearchError, WorkerError

if TYPE_CHECKING:
    from rayexp import can
    from rayexp.analysis.alignment import align
    from rayexp.analysis.driven import find_cycle
    from rayexp.analysis.fields import potential_field
    from rayexp.analysis.fixed_points import fixed_points
    from rayexp.analysis.lyapunov import lyapunov_exponent, lyapunov_spectrum
    from rayexp.api import analyze, demo, evaluate, gallery, train, ui
    from rayexp.can.commands import megatune
    from rayexp.comparing import compare
    from rayexp.envs.maze import Maze
    from rayexp.envs.procgen import Procgen
    from rayexp.jobs.command import submit
    from rayexp.outside import load_policy
    from rayexp.sweeps.command import sweep

__all__ = [
    "InputError",
    "Maze",
    "Procgen",
    "SearchError",
    "WorkerError",
    "align",
    "analyze",
    "can",
    "compare",
    "demo",
    "evaluate",
    "find_cycle",
    "fixed_points",
    "gallery",
    "load_policy",
    "lyapunov_exponent",
    "lyapunov_spectrum",
    "megatune",
    "potential_field",
    "submit",
    "sweep",
    "train",
    "ui",
]

_HOMES = {
    "Maze": "envs.maze",
    "Procgen": "envs.procgen",
    "align": "analysis.alignment",
    "find_cycle": "analysis.driven",
    "compare": "comparing",
    "fixed_points": "analysis.fixed_points",
    "load_policy": "outside",
    "lyapunov_spectrum": "analysis.lyapunov",
    "lyapunov_exponent": "analysis.lyapunov",
    "megatune": "can",
    "potential_field": "analysis.fields",
    "submit": "jobs.command",
    "sweep": "sweeps.command",
}


def __getattr__(name: str) -> Any:
    """Exports load on first use, since torch and Ray take seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module 'rayexp' has no attribute {name!r}")
    if name == "can":
        return import_module("rayexp.can")
    return getattr(import_module(f"rayexp.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__


# The models and analyses also run on hosts that have no Gymnasium.
with suppress(ModuleNotFoundError):
    _register = import_module("gymnasium").register
    _register("rayexp/Maze-v0", "rayexp.envs.gymnasium_maze:GymnasiumMaze")
    _register(
        "rayexp/CartPoleNoVel-v0", "rayexp.envs.cartpole:without_velocities", max_episode_steps=500
    )
