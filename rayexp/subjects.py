"""From what a user calls a policy and an environment, to the policy and its study's settings."""

import os
from typing import TYPE_CHECKING, Any

from rayexp.config import TrainConfig
from rayexp.errors import InputError
from rayexp.formats import check_format
from rayexp.loading import flatten, resolve
from rayexp.runs import Run
from rayexp.starting import Overrides
from rayexp.study_config import (
    GAME_SIZES,
    GAME_TIMEOUT,
    GYM_SIZES,
    GYM_TIMEOUT,
    AnalyzeConfig,
    StudyConfig,
)

if TYPE_CHECKING:
    from rayexp.policies import TaskPolicy

_OUTSIDE_TASK = {"feedback": False, "memory": "cleared", "timeout": None}
_SIZES = {
    "maze": ({}, {}),
    "procgen": (GAME_SIZES, {"levels": 500}),
    "gym": (GYM_SIZES, {"levels": 100}),
}


def trained_config(policy: Any) -> TrainConfig | None:
    """None for a policy from another library."""
    if isinstance(policy, str | os.PathLike):
        check_format(policy, None)
        return Run.open(policy).config
    return config if isinstance(config := getattr(policy, "config", None), TrainConfig) else None


def load(policy: Any, config: StudyConfig, on_cluster: bool = False) -> "TaskPolicy":
    from rayexp.checkpoints import load_policy
    from rayexp.policies import RunPolicy, check_machine

    check_machine(config, delegates=on_cluster)
    if isinstance(policy, str | os.PathLike):
        return load_policy(policy)
    if isinstance(policy, RunPolicy):
        if not hasattr(policy, "run"):
            raise InputError("policy must be a run folder, a bundled name, or from load_policy.")
        return policy
    from rayexp import outside

    return outside.OutsidePolicy(outside.load_policy(policy), config.env)


def study_config[Study: StudyConfig](
    kind: type[Study], trained: TrainConfig | None, env: Any, overrides: Overrides
) -> Study:
    """The settings with which to score or analyse a policy that was `trained` so."""
    given, name = flatten(overrides or {}), trained.task if trained else "gym"
    task = dict(trained.env) if trained else dict(_OUTSIDE_TASK)
    if name == "gym":
        from rayexp.envs.gymnasium_trials import id_of

        task |= {} if env is None else {"id": id_of(env)}
        if "id" not in task and "env.id" not in given:
            raise InputError("Another library's policy needs its environment: --env ID, or env=.")
    elif env is not None:
        own = getattr(getattr(env, "unwrapped", env), "maze", env)
        if not all(hasattr(own, key) for key in task):
            wanted = "Procgen" if name == "procgen" else "Maze, or Gymnasium's rayexp/Maze-v0"
            raise InputError(f"env must be a rayexp.{wanted}.")
        task = {key: getattr(own, key) for key in task}
    if name == "maze" and "env.game" in given:
        raise InputError("This policy was trained on the grid maze, so it can't play env.game.")
    sizes = _SIZES[name][kind is not AnalyzeConfig]
    config = resolve(kind, {"env": task}, sizes, given)
    # A cycle is sought over many episodes, so an agent that is stuck is soon cut off.
    if kind is AnalyzeConfig and config.env.timeout is None and "env.timeout" not in given:
        config = resolve(kind, {"env": task}, sizes, given, {"env.timeout": _timeout(config)})
    if (
        isinstance(config, AnalyzeConfig)
        and config.orbits.unsolved
        and trained
        and trained.method == "es"
    ):
        raise InputError("orbits.unsolved needs a PPO agent: under ES a failure clears memory.")
    if config.env.feedback != (feedback := bool(trained and trained.env.feedback)):
        raise InputError(f"This policy's observations need env.feedback={feedback}.")
    return config


def _timeout(config: StudyConfig) -> int:
    if not config.gym:
        return GAME_TIMEOUT
    from rayexp.envs.gymnasium_trials import GymnasiumTrials

    return GymnasiumTrials(config.gym.id).limit or GYM_TIMEOUT
