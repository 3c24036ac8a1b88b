"""Runs `analyze` into a folder: the policy's own run, a copy of it, or a new one."""

import logging
from typing import cast

from rayexp.checkpoints import check_holds, copy_run
from rayexp.errors import InputError
from rayexp.laboratory import run_analyses
from rayexp.nesting import NestedMirror
from rayexp.policies import RunPolicy
from rayexp.report import write_report
from rayexp.runs import Location, Run, newest_run
from rayexp.starting import STARTED, announce_report, check_lasting
from rayexp.studies.evaluation import evaluate_policy
from rayexp.studies.results import save_evaluation, summary
from rayexp.studies.subject import Study, Subject
from rayexp.study_config import EvaluateConfig
from rayexp.tracking import Mirror

log = logging.getLogger(__name__)


def into_run(
    subject: Subject, names: list[str], out: Location | None, resume: bool
) -> dict[str, Study]:
    policy = cast(RunPolicy, subject.policy)
    check_lasting(policy.run if out is None and not policy.run.bundled else out)
    if out is not None:
        run = Run.open(out) if Run.at(out).exists else copy_run(policy, out)
    elif (run := policy.run).bundled:
        about = run.read("run.json")
        run = (resume and newest_run(about["name"], about["id"])) or copy_run(policy, None)
    with run.locked():
        check_holds(run, policy)
        results = _analysed(subject, names, run, resume)
        write_report(run)
        Mirror(run).finish(None)
    announce_report(run)
    return results


def into_new_folder(
    subject: Subject, names: list[str], out: Location | None, resume: bool
) -> dict[str, Study]:
    """For another library's policy. The folder knows it by the digest of its weights."""
    policy, config = subject.policy, subject.config
    check_lasting(out)
    run = newest_run(policy.name, policy.digest) if resume and out is None else None
    if out is not None and Run.at(out).exists:
        run = Run.open(out)
        if run.read("run.json").get("copy_of") != policy.digest:
            raise InputError(f"{run} holds another policy's results. Choose another --out.")
    about = f"{policy.kind}, with a state of {policy.core.state_size:,} values"
    run = run or Run.create(
        out, policy.name, config, kind="analyze", subject=about, copy_of=policy.digest
    )
    with run.locked():
        run.write_config(config)
        test = EvaluateConfig.like(config)
        save_evaluation(run, test, scores := evaluate_policy(policy, test))
        results = _analysed(subject, names, run, resume)
        write_report(run, config)
        mirror = NestedMirror(
            run, config, {"task": str(dict(config.env)["id"]), "core": policy.kind}
        )
        mirror.whole.values = {
            name: summary(found) for name, found in ({"evaluation": scores} | results).items()
        }
        mirror.finish("FINISHED")
    announce_report(run)
    return results


def _analysed(subject: Subject, names: list[str], run: Run, resume: bool) -> dict[str, Study]:
    log.info("%s%s", STARTED, run)
    try:
        return run_analyses(subject, names, run, resume)
    except KeyboardInterrupt:
        log.warning("Stopped. To go on, repeat the command with --resume.")
        raise
