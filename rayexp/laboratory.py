"""Runs the analyses in turn into a run folder, and decides where their shards are computed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rayexp.analysis.alignment import MAX_COLUMNS
from rayexp.errors import InputError
from rayexp.runs import Run
from rayexp.studies.acyclic import (
    FixedPointStudy,
    SpectrumStudy,
    study_fixed_points,
    study_spectrum,
)
from rayexp.studies.alignment import AlignmentStudy, study_alignment
from rayexp.studies.cycles import CycleStudy, study_cycles
from rayexp.studies.emergence import EmergenceStudy, study_emergence
from rayexp.studies.injection import InjectionStudy, study_injection
from rayexp.studies.needs import qualified, unavailable
from rayexp.studies.perturbation import PerturbationStudy, study_perturbation
from rayexp.studies.probe import ProbeStudy, study_probe
from rayexp.studies.results import load_study, save_study, settings_of
from rayexp.studies.shard_files import ShardFiles, Work
from rayexp.studies.stability import StabilityStudy, study_stability
from rayexp.studies.subject import Study, Subject
from rayexp.studies.tiles import on_threads, threads_for
from rayexp.study_config import AnalyzeConfig
from rayexp.workers import Request, has_cluster

STUDIES: dict[str, type[Study]] = {
    "cycles": CycleStudy,
    "stability": StabilityStudy,
    "perturbation": PerturbationStudy,
    "probe": ProbeStudy,
    "alignment": AlignmentStudy,
    "injection": InjectionStudy,
    "emergence": EmergenceStudy,
    "fixed_points": FixedPointStudy,
    "spectrum": SpectrumStudy,
}
MAX_HARVEST_VALUES = 2**28
_WORTH_RAY = 25_000, 10_000  # states and cycles; fewer finish on threads while Ray would start


def check_sizes(subject: Subject, names: Iterable[str]) -> None:
    config = subject.config
    for name in sorted({"alignment", "injection", "emergence"}.intersection(names)):
        key, count = "alignment.cycles", config.alignment.cycles
        if name == "emergence":
            key, count = "emergence.levels", config.emergence.count(config)
        if not unavailable(subject, name):
            check_harvest(subject, name, key, count)


def check_harvest(subject: Subject, name: str, key: str, count: int) -> None:
    if (width := subject.policy.core.memory_size) > MAX_COLUMNS:
        raise InputError(
            f"{name} takes a memory of at most {MAX_COLUMNS:,} values, and this policy's has "
            f"{width:,}.{' Leave it out with --only.' * (name in STUDIES)}"
        )
    if count * width > MAX_HARVEST_VALUES:
        raise InputError(
            f"{key}={count} is over the limit of {MAX_HARVEST_VALUES // width:,} for a memory "
            f"of {width:,} values. Lower it."
        )


def run_analyses(
    subject: Subject, names: list[str], run: Run | None, resume: bool
) -> dict[str, Study]:
    """Each result is saved as soon as it is known. Without a `run`, nothing is left on disk."""
    with ExitStack() as stack:
        folder = run or Run(Path(stack.enter_context(TemporaryDirectory())))
        spread = partial(
            _spread,
            subject.config,
            _on_ray(subject.config, [n for n in names if not unavailable(subject, n)]),
            stack,
        )
        files = ShardFiles(folder, spread, resume, subject.config.shards)
        compute: dict[str, Callable[[], Study]] = {
            "cycles": lambda: study_cycles(subject),
            "stability": lambda: study_stability(subject),
            "perturbation": lambda: study_perturbation(subject),
            "probe": lambda: study_probe(subject, files),
            "alignment": lambda: study_alignment(subject, files),
            "injection": lambda: study_injection(subject, files),
            "emergence": lambda: study_emergence(subject),
            "fixed_points": lambda: study_fixed_points(subject),
            "spectrum": lambda: study_spectrum(subject),
        }
        results = {}
        for name in names:
            settings = settings_of(name, subject)
            saved = load_study(run, name, settings, STUDIES[name]) if run and resume else None
            results[name] = saved or qualified(
                subject, unavailable(subject, name) or compute[name]()
            )
            if run and not saved:
                save_study(run, name, settings, results[name])
        return results


def _on_ray(config: AnalyzeConfig, names: list[str]) -> bool:
    if config.workers is not None:
        return config.workers > 0
    states = config.probe.states * ("probe" in names)
    cycles = config.alignment.cycles * ("alignment" in names or "injection" in names)
    return has_cluster() or states >= _WORTH_RAY[0] or cycles >= _WORTH_RAY[1]


def _spread(
    config: AnalyzeConfig, on_ray: bool, stack: ExitStack, work: Work, shards: list[range]
) -> Iterator[tuple[range, bytes]]:
    """Ray starts when the first shard needs it, and stays until `stack` closes."""
    if not on_ray:
        return on_threads(lambda shard: (shard, work(shard)), shards, threads_for(config))
    from rayexp.analysis.shards import on_ray_data
    from rayexp.cluster import placed
    from rayexp.pool import check_gpu, use_one_core

    def on_worker(shard: range) -> bytes:
        use_one_core()
        check_gpu()
        return work(shard)

    gpus = stack.enter_context(placed(Request.of(config))).gpus
    return on_ray_data(on_worker, shards, workers=config.workers, gpus=gpus)
