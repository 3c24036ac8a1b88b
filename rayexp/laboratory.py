"""Runs the analyses in turn into a run folder, and decides where their shards are computed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from rayexp.analysis.alignment import MAX_COLUMNS
from rayexp.errors import InputError
from rayexp.runs import Run
from rayexp.studies.alignment import AlignmentStudy, study_alignment
from rayexp.studies.cycles import CycleStudy, study_cycles
from rayexp.studies.emergence import EmergenceStudy, study_emergence
from rayexp.studies.injection import InjectionStudy, study_injection
from rayexp.studies.perturbation import PerturbationStudy, study_perturbation
from rayexp.studies.probe import ProbeStudy, study_probe
from rayexp.studies.results import load_study, save_study, settings_of
from rayexp.studies.shard_files import ShardFiles, Work
from rayexp.studies.stability import StabilityStudy, study_stability
from rayexp.studies.subject import Study, Subject
from rayexp.studies.tiles import on_threads
from rayexp.workers import has_cluster

MAX_HARVEST_VALUES = 2**28
_WORTH_RAY = 10  # shards; fewer finish on threads before a private Ray would have started


def check_sizes(subject: Subject, names: Iterable[str]) -> None:
    config, width = subject.config, subject.policy.core.memory_size
    for name in sorted({"alignment", "injection", "emergence"}.intersection(names)):
        key, count = "alignment.cycles", config.alignment.cycles
        if name == "emergence":
            key, count = "emergence.levels", config.emergence.count(config)
        if width > MAX_COLUMNS:
            raise InputError(
                f"{name} takes a memory of at most {MAX_COLUMNS:,} values, and this policy's has "
                f"{width:,}. Leave it out with --only."
            )
        if count * width > MAX_HARVEST_VALUES:
            raise InputError(
                f"{key}={count} is over the limit of {MAX_HARVEST_VALUES // width:,} for a memory "
                f"of {width:,} values. Lower it."
            )


def run_analyses(
    subject: Subject, names: Iterable[str], run: Run | None, resume: bool
) -> dict[str, Study]:
    """Each result is saved as soon as it is known. Without a `run`, nothing is left on disk."""
    with ExitStack() as stack:
        folder = run or Run(Path(stack.enter_context(TemporaryDirectory())))
        files = ShardFiles(folder, _Spread(subject, stack), resume, subject.config.shards)
        studies: dict[str, tuple[type[Study], Callable[[], Study]]] = {
            "cycles": (CycleStudy, lambda: study_cycles(subject)),
            "stability": (StabilityStudy, lambda: study_stability(subject)),
            "perturbation": (PerturbationStudy, lambda: study_perturbation(subject)),
            "probe": (ProbeStudy, lambda: study_probe(subject, files)),
            "alignment": (AlignmentStudy, lambda: study_alignment(subject, files)),
            "injection": (InjectionStudy, lambda: study_injection(subject, files)),
            "emergence": (EmergenceStudy, lambda: study_emergence(subject)),
        }
        results = {}
        for name in names:
            (kind, compute), settings = studies[name], settings_of(name, subject)
            saved = load_study(run, name, settings, kind) if run and resume else None
            results[name] = saved or compute()
            if run and not saved:
                save_study(run, name, settings, results[name])
        return results


class _Spread:
    """Shards go to Ray Data, unless `workers` is 0 or they aren't worth starting Ray for."""

    def __init__(self, subject: Subject, stack: ExitStack) -> None:
        self._config, self._stack = subject.config, stack

    def __call__(self, work: Work, shards: list[range]) -> Iterator[tuple[range, bytes]]:
        workers, small = self._config.workers, sum(map(len, shards)) < _WORTH_RAY
        if workers == 0 or (workers is None and small and not has_cluster()):
            return on_threads(lambda shard: (shard, work(shard)), shards, workers)
        from rayexp.analysis.shards import on_ray_data
        from rayexp.cluster import connected

        self._stack.enter_context(connected(workers or 1))
        return on_ray_data(work, shards, workers=workers, gpu=self._config.device == "cuda")
