"""A run's policy, saved and loaded."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from rayexp.custom_models.policy import Policy
from rayexp.errors import InputError
from rayexp.policies import RunPolicy
from rayexp.runs import POLICY_FILE, STATE_FILE, TRAIN, TRAINER_FILE, Row, Run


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
    policy.run, policy.name = run, run.path.name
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
