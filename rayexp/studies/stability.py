"""The `stability` analysis: Lyapunov indicators, Floquet multipliers and each step's spectrum."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rayexp.analysis.episodic import closed_loop_multipliers, episode_exponents
from rayexp.analysis.harvest import Orbit, resumed
from rayexp.analysis.lyapunov import Pairs, paired_exponents
from rayexp.analysis.spectra import Spectrum, multipliers, step_spectra
from rayexp.analysis.systems import ClosedLoop
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.cores import Core
from rayexp.custom_models.drives import Driver
from rayexp.custom_models.loop import Integers
from rayexp.envs.levels import pick_levels
from rayexp.studies.subject import Arrays, Study, Subject, joined, summarized

_SPECTRUM_LEVELS, _SPECTRUM_STEPS = 32, 50
_STEP_SIZE = 128  # on a Gymnasium environment, the largest state whose single steps get spectra
_KEPT_VALUES = 128  # of a spectrum
_BY_LEVEL = "level", "ftli", "parted", "untrained_ftli", "agrees"

_CONVERGE = Claim("Nearby rollouts converge", "Mean FTLI per step", below=True)
_LEARNED = Claim("Training is what makes them converge", "Mean FTLI per step", below=True)
_CHAOTIC = Claim("Without training, they diverge", "Mean FTLI of the untrained network")
_STABLE = Claim("The cycles are stable", "Mean leading Floquet multiplier", below=True)
_CONTRACT = Claim(
    "Every step of a cycle contracts", "Mean of a cycle's largest Re λ(J - I)", below=True
)


@dataclass(frozen=True)
class StabilityStudy(Study):
    """FTLIs are over all `levels`, and the rest over their validated `cycles`. None: no such."""

    levels: int
    median_ftli: float | None
    untrained_median_ftli: float | None
    contracting: float | None
    untrained_contracting: float | None
    parted: float
    cycles: int
    agreement: float | None
    stable: float | None
    median_multiplier: float | None
    median_margin: float | None
    smallest_margin: float | None
    contracting_steps: float | None


def study_stability(subject: Subject) -> StabilityStudy:
    config = subject.config
    count = config.stability.count(config)
    detailed = set(pick_levels(config.split, _SPECTRUM_LEVELS, config.seed).tolist())
    if large := bool(config.gym and subject.policy.core.state_size > _STEP_SIZE):
        detailed = set()

    def play(agent: Agent, levels: Integers) -> list[Arrays]:
        if not (levels := subject.lasting(agent, levels)).size:
            return []
        pairs = _pairs(subject, agent, levels)
        orbits = subject.orbits(agent, levels)
        plain = subject.starter(agent)(levels)
        plain.run(config.orbits.audit_steps)
        audited = zip(orbits, subject.orbits(agent, levels, plain), strict=True)
        by_level = {
            "level": levels,
            "ftli": pairs.exponent,
            "parted": pairs.parted > 0,
            "untrained_ftli": _pairs(subject, Agent(subject.untrained()), levels).exponent,
            "agrees": np.array([orbit.same_as(other) for orbit, other in audited if orbit], bool),
        }
        found = [orbit for orbit in orbits if orbit]
        pairs_of = zip(found, _multipliers(subject, agent, found), strict=True)
        known = ((o, values) for o, values in pairs_of if np.isfinite(values).all())
        return [by_level, *(_spectra(agent, o, values, o.level in detailed) for o, values in known)]

    parts = [part for tile in subject.tiles("Stability", count, play) for part in tile]
    arrays = dict.fromkeys(_BY_LEVEL, np.empty(0)) | joined(parts)
    if example := next((part for part in parts if "step_spectrum" in part), None):
        arrays["step_spectrum"] = example["step_spectrum"]
    ftli, untrained = (arrays[k][np.isfinite(arrays[k])] for k in ("ftli", "untrained_ftli"))
    leading, margin, by_step, by_cycle = (
        arrays.get(name, np.empty(0))
        for name in ("multiplier", "margin", "largest_by_step", "largest_by_cycle")
    )
    stable = _STABLE.judge_means(leading, {"neutral": 1})
    converge = _CONVERGE.judge_means(ftli, {"neutral": 0})
    learned = _LEARNED.judge_means(ftli, {"untrained network": untrained})
    if config.gym and config.gym.memory == "cleared":
        converge = replace(converge, note="A random nudge is followed only to its episode's end.")
        unlike = "The two networks' nudges last as long as their episodes, which differ."
        learned = replace(learned, outcome="can't tell", note=unlike)
        stable = replace(stable, note="Every multiplier is therefore 0 by construction.")
    contract = _CONTRACT.judge_means(by_cycle, {"neutral": 0})
    if large:
        contract = replace(contract, note=f"It needs a state of at most {_STEP_SIZE} values.")
    return StabilityStudy(
        levels=len(arrays["level"]),
        median_ftli=summarized(np.median, ftli),
        untrained_median_ftli=summarized(np.median, untrained),
        contracting=summarized(np.mean, ftli < 0),
        untrained_contracting=summarized(np.mean, untrained < 0),
        parted=summarized(np.mean, arrays["parted"]) or 0.0,
        cycles=len(leading),
        agreement=summarized(np.mean, arrays["agrees"]),
        stable=summarized(np.mean, leading < 1),
        median_multiplier=summarized(np.median, leading),
        median_margin=summarized(np.median, margin),
        smallest_margin=summarized(np.min, margin),
        contracting_steps=summarized(np.mean, by_step < 0),
        verdicts=[
            converge,
            learned,
            _CHAOTIC.judge_means(untrained, {"neutral": 0}),
            stable,
            contract,
        ],
        arrays=arrays,
    )


def _pairs(subject: Subject, agent: Agent, levels: Integers) -> Pairs:
    """Warm up, and then follow pairs for as long again, in double precision."""
    steps, warm = subject.config.stability.steps, subject.starter(agent)(levels)
    warm.run(steps)
    start = subject.starter(Agent(deepcopy(agent.policy).double()))
    if warm.env.continuous:
        return episode_exponents(start, levels, warm, steps, subject.random(int(levels[0])))
    context = np.tile(warm.env.snapshot(), (2, 1))
    loop = resumed(start, np.tile(levels, 2), warm.state.repeat(2, 1), context)
    return paired_exponents(ClosedLoop(loop), steps, subject.random(int(levels[0])))


def _multipliers(subject: Subject, agent: Agent, orbits: list[Orbit]) -> Iterable[Spectrum]:
    if not orbits or orbits[0].drive.forgetful:
        return np.zeros((len(orbits), 1), complex)
    if agent.policy.continuous:
        start = subject.starter(Agent(deepcopy(agent.policy).double()))
        return closed_loop_multipliers(start, orbits, subject.random(orbits[0].level))
    return (multipliers(*_unrolled(agent, orbit))[:_KEPT_VALUES] for orbit in orbits)


def _unrolled(agent: Agent, orbit: Orbit) -> tuple[Core, Tensor, Tensor]:
    driver = Driver(agent.policy, [orbit.drive]).precise
    return driver.policy.core, driver.unroll(torch.from_numpy(orbit.state), 0), driver.inputs(0)


def _spectra(agent: Agent, orbit: Orbit, found: Spectrum, each_step: bool) -> Arrays:
    arrays = {
        "cycle_level": np.array([orbit.level]),
        "period": np.array([len(orbit.drive)]),
        "multiplier": np.abs(found[:1]),
        "multipliers": found[None].astype(np.complex64),
        "margin": np.array([orbit.margin]),
    }
    if each_step:
        core, states, inputs = _unrolled(agent, orbit)
        spectra = step_spectra(core, states[:_SPECTRUM_STEPS], inputs[:_SPECTRUM_STEPS])
        arrays["step_spectrum"] = spectra[:, :_KEPT_VALUES]
        arrays["largest_by_step"] = spectra[:, 0]
        arrays["largest_by_cycle"] = spectra[:, 0].max(keepdims=True)
    return arrays
