"""Opens a policy from another library, and fits it to an environment."""

import os
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from rayexp import checkpoints
from rayexp.config import EnvSettings
from rayexp.custom_models.adapters.plain import Outside, TorchPolicy
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.kernels.threads import one_torch_thread
from rayexp.custom_models.loop import best
from rayexp.envs.gymnasium_trials import GymnasiumTrials
from rayexp.envs.levels import pick_levels
from rayexp.errors import InputError
from rayexp.formats import FORMATS, check_format
from rayexp.policies import RunPolicy, TaskPolicy, make_env
from rayexp.references import imported

CHECKED_STEPS, _ALIKE = 200, 1e-3


def load_policy(source: Any, format: str | None = None, *, normalizer: Any = None) -> Any:
    """The policy of a run, a run folder or a bundled name; or one from another library.

    That is a RecurrentPPO, an RLlib algorithm or a torch module, or a path with its `format`:
    `sb3`, `rllib` or `torch`. Opening those can run code. `normalizer` is sb3's `VecNormalize`.
    """
    if isinstance(source, Outside | RunPolicy):
        return source
    if not isinstance(source, str | os.PathLike):
        return _from_object(source, _path(normalizer))
    if not (format := check_format(source, format, normalizer)):
        return checkpoints.load_policy(source)
    path = Path(source).expanduser().resolve()
    if format == "sb3" and not find_spec("sb3_contrib"):
        raise InputError("format sb3 needs sb3-contrib. Run: pip install sb3-contrib")
    try:
        return _from_file(os.fspath(source), path, format, _path(normalizer))
    except InputError:
        raise
    except Exception as error:  # unpickling can raise anything
        raise InputError(f"Can't open {source} as {FORMATS[format]}: {error!r}.") from error


def _from_file(source: str, path: Path, format: str, normalizer: Any) -> Outside:
    if format == "sb3":
        from rayexp.custom_models.adapters.sb3 import Sb3Policy

        return Sb3Policy(path.stem, path, normalizer)
    if format == "rllib":
        from rayexp.custom_models.adapters.rllib import RllibPolicy

        return RllibPolicy(path.name, path)
    module = (
        torch.load(path, "cpu", weights_only=False) if path.exists() else imported("FILE", source)()
    )
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{source} gives a {type(module).__name__}, not a whole module. For saved weights, "
            "name a function that builds the module and loads them, as module:function."
        )
    return TorchPolicy(type(module).__name__, module)


def _from_object(source: Any, normalizer: Any) -> Outside:
    name = type(source).__name__
    if hasattr(getattr(source, "policy", None), "lstm_actor"):
        from rayexp.custom_models.adapters.sb3 import Sb3Policy

        return Sb3Policy(name, source, normalizer)
    if normalizer is not None:
        raise InputError("normalizer is for an sb3-contrib model.")
    if hasattr(source, "learner_group"):
        with TemporaryDirectory() as folder:
            source.save_to_path(saved := Path(folder, name))
            return _from_file(name, saved, "rllib", None)
    if not isinstance(source, nn.Module) or hasattr(source, "forward_inference"):
        raise InputError(
            f"A {name} is not a policy. Give a run folder, a bundled name, a RecurrentPPO, an "
            "RLlib algorithm or a torch module."
        )
    return TorchPolicy(name, source)


def _path(given: Any) -> Any:
    return Path(given).expanduser() if isinstance(given, str | os.PathLike) else given


class OutsidePolicy(TaskPolicy):
    """The whole of the original is its core. The head only puts continuous actions in our units."""

    def __init__(self, outside: Outside, settings: EnvSettings) -> None:
        env = cast(GymnasiumTrials, make_env(settings))
        core, count = outside.core(spaces := env.spaces), env.action_count
        if core.output_size != count:
            raise InputError(
                f"{outside.name} gives {core.output_size} outputs, and the environment has {count} "
                "actions. Use the one that it was trained on, with its wrappers."
            )
        super().__init__(spaces.size, count, core=lambda *_: core, continuous=env.continuous)
        self.requires_grad_(False)
        self.name, self.kind = outside.name, outside.kind
        middle, reach = (spaces.middle, spaces.reach) if env.continuous else (0, np.ones(count))
        self.head.weight.copy_(torch.tensor(1 / reach).diag())
        self.head.bias.copy_(torch.tensor(-middle / reach))
        self._check(outside, env)

    def untrained(self) -> "OutsidePolicy":
        """Each layer is reset as torch would start it. Any other weights are shuffled."""
        control = deepcopy(self)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            for layer in control.core.modules():
                for weight in layer.parameters(recurse=False):
                    weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
                getattr(layer, "reset_parameters", lambda: None)()
        return control

    @torch.no_grad()
    @one_torch_thread()
    def _check(self, outside: Outside, env: GymnasiumTrials) -> None:
        """Play the original, and follow it in one row of a batch whose other row differs."""
        spaces, real, agent, steps = env.spaces, env.borrow(), Agent(self), 0
        for level in pick_levels("validation", CHECKED_STEPS, 0).tolist():
            original, state = outside.episode(spaces), self.initial_state(2)
            observation, ended = real.reset(seed=level)[0], False
            while not ended and (steps := steps + 1) <= CHECKED_STEPS:
                row = spaces.flat(observation)
                readings = agent.step(state, np.stack([row, row[::-1]]), np.ones(2, bool))[:1]
                ours = best(readings[:, : self.action_count], self.continuous)[0]
                try:
                    theirs = spaces.standard(original(observation))
                except (ValueError, RuntimeError) as error:
                    raise InputError(f"{self.name} can't play this environment: {error}") from error
                gap = (
                    np.abs(ours - theirs)
                    if self.continuous
                    else readings[0, ours] - readings[0, theirs]
                )
                if not np.max(gap) <= _ALIKE:
                    raise InputError(
                        f"rayexp doesn't reproduce {self.name}: at step {steps} it chose {ours}, "
                        f"and the original {theirs}. A step must be deterministic, treat each row "
                        "of a batch alone, and keep all its memory in its state."
                    )
                observation, _, terminated, truncated, _ = real.step(spaces.native([theirs])[0])
                ended = terminated or truncated
            if steps >= CHECKED_STEPS:
                return
