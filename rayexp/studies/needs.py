"""What an analysis needs of its subject, and the conditions under which its verdicts hold."""

from dataclasses import dataclass, replace

from rayexp.analysis.fixed_points import MAX_SIZE
from rayexp.policies import RunPolicy
from rayexp.studies.cycles import REPEATS
from rayexp.studies.subject import Study, Subject
from rayexp.study_config import ACYCLIC

_NO_REPLAY = "an environment that replays a level exactly after reset(seed=level). This one doesn't"
_MEMORY = {
    "kept": "Memory is kept between episodes.",
    "cleared": "Memory is cleared at each episode.",
}


@dataclass(frozen=True)
class Unavailable(Study):
    """Stands in for the result of an analysis that can't apply."""

    needs: str


def unavailable(subject: Subject, name: str) -> Unavailable | None:
    if not (needs := [need for need, lacking in _needs(subject, name) if lacking]):
        return None
    # Without exact replay nothing is known of cycles, and that is itself the verdict.
    verdicts = [replace(REPEATS.untested(), note=f"It needs {_NO_REPLAY}.")] * (name == "cycles")
    return Unavailable("; ".join(needs), verdicts=verdicts, arrays={})


def qualified[Kind: Study](subject: Subject, study: Kind) -> Kind:
    """With the treatment of memory named in each verdict."""
    if not (gym := subject.config.gym):
        return study
    notes = (f"{_MEMORY[gym.memory]} {verdict.note or ''}".strip() for verdict in study.verdicts)
    pairs = zip(study.verdicts, notes, strict=True)
    return replace(study, verdicts=[replace(verdict, note=note) for verdict, note in pairs])


def _needs(subject: Subject, name: str) -> list[tuple[str, bool]]:
    gym, core = subject.config.gym, subject.policy.core
    if name in ACYCLIC:
        return [
            (
                f"a state of at most {MAX_SIZE:,} values",
                name == ACYCLIC[0] and core.state_size > MAX_SIZE,
            )
        ]
    if not gym:
        return []
    carried, fields = (
        ("perturbation", "probe", "injection"),
        ("alignment", "injection", "emergence"),
    )
    return [
        (_NO_REPLAY, not subject.replays),
        ("env.memory=kept", name in carried and gym.memory == "cleared"),
        ("the agent's position, from env.position", name in fields and not gym.position),
        ("a goal to reach, from env.solved", name == "injection" and gym.solved == "any"),
        ("a run's checkpoints", name == "emergence" and not isinstance(subject.policy, RunPolicy)),
    ]
