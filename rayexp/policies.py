"""A run's policy and environment: built from its config."""

import hashlib
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rayexp.config import CORES, EnvSettings, GymSettings, MazeSettings, Shared, TrainConfig
from rayexp.custom_models.loop import Floats
from rayexp.custom_models.policy import Policy
from rayexp.custom_models.symmetry import Tying
from rayexp.custom_models.wrapped import WrappedCore
from rayexp.envs.levels import pick_levels
from rayexp.envs.maze import Maze
from rayexp.envs.procgen import Procgen
from rayexp.envs.procgen_setup import library
from rayexp.envs.replayed import Replayed
from rayexp.errors import InputError
from rayexp.references import imported
from rayexp.runs import Row, Run

MAX_BATCH_VALUES = 2**29
_CALIBRATION, _CLIP = (8, 256), 10  # trials and steps of random play; standard deviations


def make_env(settings: EnvSettings, **options: Any) -> Maze | Replayed:
    """`options` are for a Gymnasium environment."""
    if isinstance(settings, GymSettings):
        from rayexp.envs.gymnasium_trials import GymnasiumTrials

        return GymnasiumTrials(**dict(settings), **options)
    return (Maze if isinstance(settings, MazeSettings) else Procgen)(**settings.model_dump())


class TaskPolicy(Policy):
    """A policy that knows how it sees a task, and what it would be without training."""

    name: str
    kind: str  # of core
    forgets_failures = False  # whether a timeout clears memory

    def make_env(self, settings: EnvSettings, **options: Any) -> Maze | Replayed:
        return make_env(settings, **options)

    @property
    def digest(self) -> str:
        weights = (weight.numpy(force=True).tobytes() for weight in self.state_dict().values())
        return hashlib.sha256(b"".join(weights)).hexdigest()

    def untrained(self) -> "TaskPolicy":
        raise NotImplementedError


class RunPolicy(TaskPolicy):
    """A policy that knows its `config` and, once loaded, its `run` and learning `curve`.

    It sees a Gymnasium environment's observations less its `offset`, and times its `gain`.
    """

    run: Run
    curve: list[Row]
    offset: Tensor
    gain: Tensor

    def __init__(self, config: TrainConfig) -> None:
        env: Any = make_env(config.env, framed=True)
        model = config.model.model_dump(exclude={"symmetric", "vision"})
        if sees := bool(config.game or (config.gym and env.spaces.framed)):
            model["encoder_size"] = model["encoder_size"] or model["hidden_size"]
        if model["core"] not in CORES:
            model["core"] = partial(_own_core, model["core"])
        super().__init__(
            env.observation_size,
            env.action_count,
            **model,
            vision=config.model.vision if sees else None,
            critic=config.method == "ppo",
            continuous=env.continuous,
            seed=config.seed,
        )
        self.config, self.kind = config, str(config.model.core)
        # As in the paper's Algorithm 1.
        self.forgets_failures = config.method == "es" and not config.gym
        if config.gym:
            self.register_buffer("offset", torch.zeros(env.spaces.size))
            self.register_buffer("gain", torch.ones(env.spaces.size))
        if config.model.symmetric:
            tying = self.tying()
            self.load_state_dict(tying.weights(tying.read(self)))

    def make_env(self, settings: EnvSettings, **options: Any) -> Maze | Replayed:
        """With `sight`, a frame's features take its place."""
        if not isinstance(settings, GymSettings):
            return make_env(settings)
        offset, gain = (part.float().numpy(force=True) for part in (self.offset, self.gain))
        sight, env = options.pop("sight", None), cast(Any, make_env(settings, framed=True))
        if (env.spaces.size, env.action_count) != (len(gain), self.action_count):
            raise InputError(
                f"This policy takes {len(gain)} values and has {self.action_count} actions, and "
                f"{settings.id} has {env.spaces.size} and {env.action_count}."
            )
        limit = np.where(env.spaces.real, _CLIP, np.inf).astype(np.float32)

        def encode(row: Floats) -> Floats:
            row = np.minimum(np.maximum((row - offset) * gain, -limit), limit)
            return sight(row[None])[0] if sight else row

        return make_env(settings, framed=True, encode=encode, **options)

    def calibrate(self) -> None:
        """Standardise real-valued observations, once and for all, by those of random play."""
        env: Any = make_env(self.config.env, framed=True)
        (trials, steps), random, seen = _CALIBRATION, np.random.default_rng(self.config.seed), []
        real = np.flatnonzero(env.spaces.real)
        env.start(pick_levels("train", trials, self.config.seed))
        for actions in env.random_actions(random, steps, trials):
            seen.append(env.observation[:, real])
            env.step(actions, np.ones(trials, bool))
        values = torch.from_numpy(np.concatenate(seen))
        spread = values.var(0, correction=0).sqrt() if real.size else torch.empty(0)
        self.offset[real], self.gain[real] = values.mean(0), 1 / spread.where(spread > 1e-6, 1)

    def untrained(self) -> "RunPolicy":
        return RunPolicy(self.config)

    def tying(self) -> Tying:
        env = make_env(self.config.env) if self.config.model.symmetric else None
        return Tying(self, env.turn() if isinstance(env, Maze) else None)


def _own_core(name: str, input_size: int, hidden_size: int) -> WrappedCore:
    kind = imported("model.core", name)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"model.core={name} must be a subclass of torch.nn.Module.")
    try:
        module = kind(input_size, hidden_size)
    except TypeError as error:
        raise InputError(
            f"model.core={name} must take (input_size, hidden_size): {error}."
        ) from error
    return WrappedCore(module, input_size)


def untrained_policy(policy: TaskPolicy, scale: float) -> TaskPolicy:
    """The weights that training starts from, with each matrix multiplied by `scale`."""
    control = policy.untrained().requires_grad_(False)
    for name, weight in control.named_parameters():
        if weight.ndim > 1 and "weight" in name:
            weight.mul_(scale)
    return control


def device_here(config: Shared) -> str:
    """A cluster's head may have no GPU, though its workers do."""
    return config.device if config.device == "cpu" or torch.cuda.is_available() else "cpu"


def check_machine(config: Shared, *, delegates: bool = False) -> None:
    """That this machine can run the task and, unless it `delegates` to a cluster, on the device.

    Procgen is fetched here if it must be.
    """
    if config.device == "cuda" and not (delegates or torch.cuda.is_available()):
        raise InputError("device=cuda, but torch finds no GPU here. Use device=cpu.")
    if config.game:
        library()
    if isinstance(config, TrainConfig) and (config.gym or config.model.core not in CORES):
        _check_own(config)


def _check_own(config: TrainConfig) -> None:
    """That the user's environment and core work, and that a batch of them fits in memory."""
    env = RunPolicy(config).make_env(config.env)
    env.start(pick_levels("train", 1, 0))
    if config.method == "ppo" and config.ppo.batch_steps * env.observation_size > MAX_BATCH_VALUES:
        raise InputError(
            f"A batch of these observations is over the limit of {MAX_BATCH_VALUES:,} values. "
            "Lower ppo.trials or ppo.trial_steps."
        )
