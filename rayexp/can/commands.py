"""The commands of `rayexp can`. Each checks its input before it writes anything or starts Ray."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rayexp.can.config import PAPER, CanConfig, can_config, check_search, check_train, refuse_unused
from rayexp.errors import InputError
from rayexp.loading import CAN_PRESETS, presets, read_yaml, resolve
from rayexp.nesting import NestedMirror
from rayexp.runs import Location, Run
from rayexp.starting import Command, Overrides, admitted
from rayexp.workers import Request

if TYPE_CHECKING:
    from rayexp.can.megatuning import Megatuned
    from rayexp.can.tabulating import Table
    from rayexp.can.training import Trained
    from rayexp.custom_models.attractor.network import Network

_TRAIN = Command(
    "can train", partial(resolve, CanConfig), can_config, presets(CAN_PRESETS), ("workers",)
)
_MEGATUNE = replace(_TRAIN, kind="can megatune")


def train(
    source: Location = "ring",
    overrides: Overrides = None,
    *,
    out: Location | None = None,
    resume: bool = False,
) -> "Trained":
    """Train one network and its control, test them frozen, and give the verdict.

    `source` is a preset, a YAML file or a `megatune_best_<topology>.json`.
    """
    config, run = _TRAIN.plan(source, overrides, out, resume)
    check_train(config, overrides)
    snapshot, notes = _snapshot(config, run)
    from rayexp.can.training import train_into

    run = run or _TRAIN.create(source, overrides, out, config, **notes)
    with _writing(_TRAIN, run, config) as mirror:
        return train_into(run, mirror.whole, config.plain, snapshot)


def megatune(
    source: Location = "ring",
    overrides: Overrides = None,
    *,
    out: Location | None = None,
    resume: bool = False,
) -> "Megatuned":
    """Search for the network's settings on Ray Tune, then probe and verify the winner."""
    config, run = _MEGATUNE.plan(source, overrides, out, resume)
    check_search(config, overrides)
    snapshot, notes = _snapshot(config, run)
    with admitted(Request(config.workers)):
        from rayexp.can.megatuning import megatune_into

        run = run or _MEGATUNE.create(source, overrides, out, config, **notes)
        with _writing(_MEGATUNE, run, config) as mirror:
            return megatune_into(run, mirror, config, snapshot)


def table(
    source: Location = PAPER,
    overrides: Overrides = None,
    *,
    out: Location | None = None,
    resume: bool = False,
) -> "Table":
    """The paper's Table 1 over several seeds; or its four cells for one preset or file."""
    from rayexp.can.table_plan import plan_table

    command = replace(_TRAIN, kind="can table", presets=[PAPER, *_TRAIN.presets])
    unused = dict.fromkeys(
        ("controller.kind", "training.counting"), "the table has a cell for each"
    )
    refuse_unused(overrides, unused | {"search": "it is for rayexp can megatune"})
    config, run, cases, notes = plan_table(command, source, overrides, out, resume)
    snapshot, more = _snapshot(config, run)
    from rayexp.can.tabulating import table_into

    run = run or command.create(source, overrides, out, config, **notes, **more)
    with _writing(command, run, config) as mirror:
        return table_into(run, mirror, config, cases, snapshot)


def load_network(source: Location) -> "Network":
    """The trained network of a `can train` run. `matrices()` gives its weights."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    from rayexp.can.training import NETWORK_FILE
    from rayexp.custom_models.attractor.network import Network

    (run := Run.open(source)).check_kind(_TRAIN.kind)
    config = resolve(CanConfig, read_yaml(run.file("config.yaml")))
    try:
        return Network.of(config.network, load_file(run.file(NETWORK_FILE)))
    except (OSError, SafetensorError) as error:
        raise InputError(f"Can't read {run.locate(NETWORK_FILE)}: {error}") from None


def _snapshot(config: CanConfig, run: Run | None) -> tuple["Network | None", dict[str, Any]]:
    if not (path := config.phase_a.snapshot):
        return None, {}
    from rayexp.can.snapshots import read_snapshot

    network, digest = read_snapshot(config), hashlib.sha256(path.read_bytes()).hexdigest()
    if run and run.read("run.json").get("snapshot_sha256") != digest:
        raise InputError(f"{path} has changed since {run} began. Restore it, or start anew.")
    return network, {"snapshot_sha256": digest}


@contextmanager
def _writing(command: Command[CanConfig], run: Run, config: CanConfig) -> Iterator[NestedMirror]:
    mirror = NestedMirror(run, config, network_tags(command.kind))
    with command.writing(run, mirror, config):
        yield mirror


def network_tags(kind: str) -> dict[str, str]:
    return {"task": "counting", "method": kind, "core": "spiking"}
