"""`rayexp compare`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rayexp.errors import InputError
from rayexp.loading import flatten
from rayexp.nesting import NestedMirror
from rayexp.runs import Location, Run, check_free
from rayexp.starting import Overrides, announce_report, check_lasting
from rayexp.study_config import AnalyzeConfig
from rayexp.subjects import load, study_config, trained_config

if TYPE_CHECKING:
    from rayexp.studies.comparison import Comparison

MAX_AGENTS = 16
_LEVELS = {"maze": 4096, "procgen": 1024, "gym": 512}


def compare(
    policies: Sequence[Any],
    env: Any = None,
    overrides: Overrides = None,
    *,
    out: Location | None = None,
) -> "Comparison":
    """Set agents side by side on the same levels, and write a report into a new run folder.

    They are whatever `analyze` takes. `env` is needed only for a policy from another library.
    """
    if isinstance(policies, str | os.PathLike) or not 2 <= len(policies) <= MAX_AGENTS:
        raise InputError(f"compare takes a list of 2 to {MAX_AGENTS} runs.")
    check_lasting(out if out is None else check_free(out))
    configs = _configs(policies, env, overrides)
    from rayexp.analysis.figures import comparison
    from rayexp.laboratory import check_harvest
    from rayexp.pages import write_page
    from rayexp.studies.comparison import Entrant, compare_agents
    from rayexp.studies.results import save_study, summary
    from rayexp.studies.subject import Subject

    loaded, entrants = [load(*pair) for pair in zip(policies, configs, strict=True)], []
    names = [policy.name for policy in loaded]
    for k, (policy, config) in enumerate(zip(loaded, configs, strict=True), 1):
        check_harvest(subject := Subject(policy, config), "compare", "levels", config.levels)
        if config.gym and not subject.replays:
            raise InputError("compare needs an environment that replays a level exactly.")
        name = policy.name + f" ({k})" * (names.count(policy.name) > 1)
        entrants.append(Entrant(name, policy.kind, subject))
    found, config = compare_agents(entrants), configs[0]
    names, shown = [entrant.name for entrant in entrants], summary(found)
    settings = config.in_effect(
        include={"seed", "device", "env", "split", "levels", "orbits", "alignment"}
    )
    figures = {"loops": comparison.loops(found.arrays, names)} if found.arrays else {}
    if any(pair.held_out for pair in found.pairs):
        figures["pairs"] = comparison.alignment(shown["pairs"], names)
    with (run := Run.create(out, "compare", config, kind="compare", agents=names)).locked():
        save_study(run, "compare", settings, found)
        write_page(run, "compare.html", figures, found=shown, settings=settings, config=config)
        mirror = NestedMirror(run, config, {"agents": ", ".join(names)})
        mirror.whole.values = {"compare": shown}
        mirror.finish("FINISHED")
    announce_report(run)
    return found


def _configs(policies: Sequence[Any], env: Any, overrides: Overrides) -> list[AnalyzeConfig]:
    """Each agent's. All but what an agent is told of its last step must be the same."""
    trained = [trained_config(policy) for policy in policies]
    task = next((config.task for config in trained if config), "gym")
    given = {"levels": _LEVELS[task], "alignment.neural_components": 32} | flatten(overrides or {})
    if task == "gym" and env is not None:
        from rayexp.envs.gymnasium_trials import id_of

        env = id_of(env)
    configs = [study_config(AnalyzeConfig, config, env, given) for config in trained]
    first, *others = (config.env.model_dump(exclude={"feedback", "position"}) for config in configs)
    for other in others:
        if first.keys() != other.keys():
            raise InputError("The agents play different kinds of task. Compare agents of one task.")
        for key in (key for key in first if first[key] != other[key]):
            raise InputError(
                f"The agents have env.{key}={first[key]} and {other[key]}. Set env.{key} for all."
            )
    return configs
