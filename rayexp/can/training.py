"""`can train`: one experiment, saved into a run folder."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from rayexp.analysis.assessment import Assessment, experiment
from rayexp.analysis.figures.attractor import running_mean
from rayexp.can.report import write_report
from rayexp.can.snapshots import write_snapshot
from rayexp.custom_models.attractor.network import Network
from rayexp.custom_models.attractor.settings import AttractorSettings
from rayexp.nesting import Part
from rayexp.runs import Run

NETWORK_FILE = "results/network.safetensors"


@dataclass(frozen=True)
class Saved:
    """A result that can be used as the path of its run folder, which is text if it is a URI."""

    run_dir: Path | str

    def __fspath__(self) -> str:
        return str(self.run_dir)

    @property
    def report(self) -> Path | str:
        return Run.at(self.run_dir).locate("report.html")


@dataclass(frozen=True)
class Trained(Assessment, Saved):
    pass


def train_into(
    run: Run, shown: Part, settings: AttractorSettings, snapshot: Network | None
) -> Trained:
    done = experiment(settings, snapshot)
    arrays = done.arrays()
    with run.writing(NETWORK_FILE) as path:
        save_file({name: array.copy() for name, array in done.network.matrices().items()}, path)
    with run.writing("results/figures.npz") as path:
        np.savez_compressed(path, allow_pickle=False, **arrays)
    save_snapshot(run, done.snapshot, settings)
    run.write("results/train.json", asdict(done.assessment))
    label = settings.network.topology
    write_report(run, {label: arrays}, settings=settings, assessments={label: done.assessment})

    shown.values = tracked(done.assessment)
    shown.curves = {
        f"training_accuracy.phase_{name}": list(zip(*running_mean(phase.scores), strict=True))
        for name, phase in done.phases.items()
    }
    return Trained(run.locate(), **vars(done.assessment))


def save_snapshot(run: Run, snapshot: Network, settings: AttractorSettings) -> None:
    """If the reference's format can hold it: that has no place for masks."""
    if settings.published and not (settings.network.radius or settings.network.kernel_width):
        with run.writing(f"phaseA_state_{settings.network.cues}.json.gz") as path:
            write_snapshot(path, snapshot, settings)


def tracked(assessment: Assessment) -> dict[str, Any]:
    return {key: value for key, value in vars(assessment).items() if key != "moves"}
