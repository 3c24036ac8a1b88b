"""A run's policy and environment: built from its config, saved and loaded."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from rayexp.config import EnvSettings, MazeSettings, Shared, TrainConfig
from rayexp.custom_models.policy import Policy
from rayexp.custom_models.symmetry import Tying
from rayexp.envs.maze import Maze
from rayexp.envs.procgen import Procgen
from rayexp.envs.procgen_setup import library
from rayexp.errors import InputError
from rayexp.runs import POLICY_FILE, STATE_FILE, TRAIN, TRAINER_FILE, Row, Run


def make_env(settings: EnvSettings) -> Maze | Procgen:
    return (Maze if isinstance(settings, MazeSettings) else Procgen)(**settings.model_dump())


class RunPolicy(Policy):
    """A policy that knows its `config` and, once loaded, its `run` and learning `curve`."""

    run: Run
    curve: list[Row]

    def __init__(self, config: TrainConfig) -> None:
        env = make_env(config.env)
        super().__init__(
            env.observation_size,
            env.action_count,
            **config.model.model_dump(exclude={"symmetric", "vision"}),
            vision=config.model.vision if config.game else None,
            critic=config.method == "ppo",
            seed=config.seed,
        )
        self.config = config
        if config.model.symmetric:
            tying = self.tying()
            self.load_state_dict(tying.weights(tying.read(self)))

    @property
    def forgets_failures(self) -> bool:
        """Whether a timeout clears memory: it does under ES, as in the paper's Algorithm 1."""
        return self.config.method == "es"

    def tying(self) -> Tying:
        env, tied = make_env(self.config.env), self.config.model.symmetric
        return Tying(self, env.turn() if tied and isinstance(env, Maze) else None)


def untrained_policy(config: TrainConfig, scale: float) -> RunPolicy:
    """The weights that training starts from, with each matrix multiplied by `scale`."""
    policy = RunPolicy(config).requires_grad_(False)
    for name, weight in policy.named_parameters():
        if weight.ndim > 1 and "weight" in name:
            weight.mul_(scale)
    return policy


def load_policy(source: str | os.PathLike[str]) -> RunPolicy:
    """The policy at the last checkpoint of a run, a run folder or a bundled name."""
    (run := Run.open(source)).check_kind(TRAIN)
    if not run.checkpoints:
        raise InputError(f"{run} has no checkpoint yet. Train it with --resume.")
    return load_checkpoint(run, run.checkpoints[-1])


def load_checkpoint(run: Run, checkpoint: Path) -> RunPolicy:
    policy, file = RunPolicy(run.config), checkpoint / POLICY_FILE
    try:
        policy.load_state_dict(read_tensors(run, file))
    except RuntimeError:
        raise InputError(
            f"{run.locate(file)} doesn't fit the model in config.yaml. Undo edits to it."
        ) from None
    policy.run = run
    policy.curve = [row for row in run.curve if row["iteration"] <= int(checkpoint.name)]
    return policy


def read_tensors(run: Run, file: Path) -> dict[str, Tensor]:
    """One of a checkpoint's files."""
    try:
        content = run.file(file).read_bytes()
        recorded = json.loads(run.file(file.with_name(STATE_FILE)).read_bytes()).get("sha256", {})
        if recorded.get(file.name) not in (None, hashlib.sha256(content).hexdigest()):
            raise ValueError("it is damaged, since its SHA-256 has changed")
        return load(content)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Can't read {run.locate(file)}: {error}. "
            "Move its folder away to use the checkpoint before it."
        ) from None


def save_checkpoint(
    run: Run, curve: list[Row], policy: Policy, trainer_state: Mapping[str, Tensor] | None = None
) -> None:
    """Save the checkpoint that the last row of `curve` describes."""
    run.write("curve.json", curve)
    with run.writing(f"checkpoints/{int(curve[-1]['iteration']):06d}") as folder:
        folder.mkdir()
        digests = {}
        for name, tensors in (POLICY_FILE, policy.state_dict()), (TRAINER_FILE, trainer_state):
            if tensors is not None:
                dense = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
                (folder / name).write_bytes(content := save(dense))
                digests[name] = hashlib.sha256(content).hexdigest()
        (folder / STATE_FILE).write_text(json.dumps({**curve[-1], "sha256": digests}))


def copy_run(policy: RunPolicy, out: str | os.PathLike[str] | None) -> Run:
    """A new run folder that holds `policy` as it is now, with the run's earlier weights."""
    about = policy.run.read("run.json")
    run = Run.create(out, about["name"], policy.config, copy_of=about["id"])
    with run.locked():
        save_checkpoint(run, policy.curve, policy)
        for earlier in policy.run.checkpoints:
            if int(earlier.name) < run.iterations:
                with run.writing(f"checkpoints/{earlier.name}") as folder:
                    folder.mkdir()
                    for name in POLICY_FILE, STATE_FILE:
                        shutil.copyfile(policy.run.file(earlier / name), folder / name)
        if (scores := policy.run.result("evaluation")) and _holds(policy.run, policy):
            run.write("results/evaluation.json", scores)
    return run


def check_holds(run: Run, policy: RunPolicy) -> None:
    if run.bundled or not _holds(run, policy):
        raise InputError(f"{run} holds another policy. Choose another --out.")


def _holds(run: Run, policy: RunPolicy) -> bool:
    saved = load_policy(run)
    pairs = zip(saved.parameters(), policy.parameters(), strict=True)
    return saved.config == policy.config and all(a.equal(b.cpu()) for a, b in pairs)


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
