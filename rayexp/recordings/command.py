"""`rayexp analyze` on a recording."""

import os
from pathlib import Path
from typing import Any

from rayexp.loading import dump, resolve
from rayexp.nesting import NestedMirror
from rayexp.runs import Location, Run, check_free
from rayexp.starting import Overrides, announce_report, check_lasting
from rayexp.study_config import FEW_COMPONENTS, RecordingConfig


def analyze_recording(source: Any, overrides: Overrides, out: Location | None) -> dict[str, Any]:
    config = resolve(RecordingConfig, FEW_COMPONENTS, overrides or {})
    check_lasting(out if out is None else check_free(out))
    from rayexp.recordings.files import read_trials

    trials = read_trials(source)
    from rayexp.recordings.studies import study_loops, study_paths
    from rayexp.report import write_report
    from rayexp.studies.results import save_study, summary

    loops, found = study_loops(trials, config)
    results = {"loops": loops, "alignment": study_paths(trials, found, config)}
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "recording"
    run = Run.create(out, name, config, kind="analyze", subject="A recording")
    with run.locked():
        rows = [{"trial": trial, "period": period} for trial, period in loops.periods.items()]
        run.write_table("results/loops.csv", rows)
        for analysis, study in results.items():
            save_study(run, analysis, dump(config), study)
        write_report(run, config)
        mirror = NestedMirror(run, config, {"task": "recording"})
        mirror.whole.values = {analysis: summary(study) for analysis, study in results.items()}
        mirror.finish("FINISHED")
    announce_report(run)
    return results
