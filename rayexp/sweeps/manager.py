"""Keeps a sweep's folder, its runs and their MLflow mirrors in step with its turns."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from rayexp.can.commands import network_tags
from rayexp.can.config import CanConfig
from rayexp.can.snapshots import read_snapshot
from rayexp.nesting import NestedMirror
from rayexp.runs import TRAIN, Run
from rayexp.sweeps.config import POINTS_FILE, SweepConfig
from rayexp.sweeps.objective import objective_of
from rayexp.sweeps.turn import Job, Outcome, files_to_send, store_files
from rayexp.tracking import Mirror
from rayexp.tuning.sweep import ASHA_RUNGS, POINTS, Sweep, Turn

_NETWORK_RESULT = "results/train.json"

log = logging.getLogger(__name__)


def member_name(point: int, repeat: int) -> str:
    return f"runs/{point:03d}-{repeat}"


@dataclass
class _Member:
    run: Run
    mirror: Mirror
    held: ExitStack


class Manager:
    """Only this process writes. It holds each run from its first turn to its last."""

    def __init__(
        self,
        run: Run,
        mirror: Mirror,
        config: SweepConfig,
        sweep: Sweep,
        show: Callable[[float, float, str], None],
    ) -> None:
        self._run, self._mirror, self._config, self._sweep = run, mirror, config, sweep
        self._show = show
        self._open: dict[tuple[int, int], _Member] = {}
        self._mirrors: dict[tuple[int, int], Mirror] = {}
        self._save()
        # An earlier attempt may have ended before MLflow heard of these.
        for number, point in enumerate(sweep.points):
            for repeat in range(config.seeds if point.status != "running" else 0):
                if (member := self._member_run(number, repeat)).exists:
                    self._tell(number, repeat, member, self._final_status(number, repeat))

    @property
    def finished(self) -> bool:
        return self._sweep.ended == self._sweep.count and not self._sweep.out

    def take(self) -> tuple[Turn, Job] | None:
        known = len(self._sweep.points)
        turn = self._sweep.take()
        if len(self._sweep.points) > known:
            self._save()
        if turn is None:
            return None
        config = self._config.run_config(self._sweep.points[turn.point].values, turn.repeat)
        if (key := (turn.point, turn.repeat)) not in self._open:
            if not (run := self._member_run(*key)).exists:
                run.remove("config.yaml")  # all that a kill during its creation can leave
                kind = "can train" if isinstance(config, CanConfig) else TRAIN
                run = Run.create(run, f"{self._run.path.name}-{run.path.name}", config, kind=kind)
            (held := ExitStack()).enter_context(run.locked())
            self._open[key] = _Member(run, self._tell(*key, run, "RUNNING"), held)
        objective = objective_of(self._config, config)
        until = ASHA_RUNGS[turn.rung] if self._config.scheduler else 1
        snapshot = None
        if isinstance(config, CanConfig) and config.phase_a.snapshot:
            snapshot = read_snapshot(config)
        files = files_to_send(self._open[key].run, objective)
        return turn, Job(config, objective, until, files, snapshot)

    def give(self, turn: Turn, outcome: Outcome) -> None:
        sweep, member = self._sweep, self._open[turn.point, turn.repeat]
        store_files(member.run, outcome.files)
        if outcome.error:
            log.warning("%s failed. %s", member.run, outcome.error)
            sweep.fail(turn, outcome.error)
        elif outcome.arrived:
            sweep.score(turn, outcome.score)
        else:
            sweep.pause(turn)
        self._save()
        if sweep.points[turn.point].status == "running":
            member.mirror.sync(wait=False)
            return
        busy = {(out.point, out.repeat) for out in sweep.out}
        for key in [key for key in self._open if key[0] == turn.point and key not in busy]:
            self._release(key, self._final_status(*key))

    def close(self) -> None:
        """Runs that are still open were cut short. Then MLflow gets all that it has missed."""
        for key in list(self._open):
            self._release(key, "KILLED")
        patient = True
        for mirror in self._mirrors.values():
            mirror.catch_up()
            if mirror.behind and patient:
                mirror.finish(mirror.status)
                patient = not mirror.behind

    def _member_run(self, point: int, repeat: int) -> Run:
        return Run.at(self._run.locate(member_name(point, repeat)))

    def _final_status(self, number: int, repeat: int) -> str:
        point = self._sweep.points[number]
        done = len(point.rungs) == self._sweep.rungs and repeat in point.rungs[-1]
        return "FAILED" if point.status == "failed" and not done else "FINISHED"

    def _release(self, key: tuple[int, int], status: str) -> None:
        member = self._open.pop(key)
        member.held.close()
        self._tell(*key, member.run, status)

    def _tell(self, number: int, repeat: int, run: Run, status: str) -> Mirror:
        point, key = self._sweep.points[number], (number, repeat)
        if key not in self._mirrors:
            config = self._config.run_config(point.values, repeat)
            self._mirrors[key] = (
                NestedMirror(run, config, network_tags("can train"), self._mirror)
                if isinstance(config, CanConfig)
                else Mirror(run, self._mirror)
            )
        mirror = self._mirrors[key]
        if isinstance(mirror, NestedMirror) and run.has(_NETWORK_RESULT):
            mirror.whole.values = run.read(_NETWORK_RESULT) | {"moves": None}
        mirror.tags |= {"sweep.point": str(number), "sweep.status": point.status}
        mirror.tags |= {"error": point.error[:2000]} if point.error else {}
        mirror.sync(status, wait=False)
        return mirror

    def _save(self) -> None:
        with self._run.writing(POINTS_FILE) as path:
            path.write_bytes(POINTS.dump_json(self._sweep.points))
        self._show(self._sweep.ended / self._sweep.count, self._sweep.ended, "")
