"""The probe on `maze-ppo-gru`: driven steps per second, and states closed per second."""

import time

import numpy as np
import torch

import rayexp
from benchmarks.timing import alone
from rayexp.analysis.probe import MAX_ORBITS, group_states, probe
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.drives import Driver
from rayexp.envs.levels import pick_levels
from rayexp.studies.subject import Subject
from rayexp.studies.tiles import on_threads
from rayexp.study_config import AnalyzeConfig

STATES, STEPS, PERIOD = 100_000, 1000, 10
MAZES, MAZE_STATES, TOLERANCE = 5, 2000, 1e-5
_TRIAL_STATES, _TILE = 4096, 2500
_CHECK_STEPS, _MOST_STEPS = 250, 10**6
_SETUPS = [
    {"library": library, "tile": tile, "split": split}
    for library in ("torch", "jax")
    for tile, split in ((128, True), (256, True), (512, True), (1024, True), (1024, False))
]


def random_states(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 128), np.float32)


def driver_of(policy, orbit):
    return Driver(policy, [orbit.drive], torch.from_numpy(orbit.state))


def contender(orbit, library, **setup):
    """`advance(states, periods)`, compiled."""
    policy = rayexp.load_policy("maze-ppo-gru").requires_grad_(False)
    if library == "rayexp":
        driver = driver_of(policy, orbit)

        def advance(states, periods):
            def work(tile):
                return driver.trip(tile, np.zeros(len(tile), int), periods).state

            return torch.cat(list(on_threads(work, torch.from_numpy(states).split(_TILE), None)))
    else:
        from benchmarks import probe_peers

        advance = getattr(probe_peers, f"with_{library}")(
            policy.core, orbit.drive.observations, **setup
        )
    advance(random_states(_TRIAL_STATES), 1)
    return lambda states, periods: np.asarray(advance(states, periods))


def stepping(orbit, count, **setup):
    advance, states = contender(orbit, **setup), random_states(count)
    began = time.perf_counter()
    ends = advance(states, STEPS // len(orbit.drive))
    return count * STEPS / (time.perf_counter() - began), ends[:_TRIAL_STATES]


def iterated(orbits, **setup):
    """Plain iteration, which drops each state once it has closed."""
    seconds, ends = 0, []
    for seed, orbit in enumerate(orbits):
        advance, states = contender(orbit, **setup), random_states(MAZE_STATES, seed)
        rows, began = np.arange(MAZE_STATES), time.perf_counter()
        for _ in range(_MOST_STEPS // _CHECK_STEPS):
            before = advance(states[rows], _CHECK_STEPS // len(orbit.drive) + 1)
            states[rows] = advance(before, 1)
            rows = rows[np.linalg.norm(states[rows] - before, axis=1) > TOLERANCE]
            if not len(rows):
                break
        seconds += time.perf_counter() - began
        ends.append(states)
    return MAZES * MAZE_STATES / seconds, ends


def probed(orbits, starts):
    """The product's probe, with the work that tells the orbits apart."""
    policy = rayexp.load_policy("maze-ppo-gru")
    closing = Subject(policy, AnalyzeConfig()).closing

    def work(job):
        return probe(driver_of(policy, job[0]), torch.from_numpy(job[1]), **closing)

    work((orbits[0], starts[0][:2]))
    began = time.perf_counter()
    found = list(on_threads(work, zip(orbits, starts, strict=True), None))
    rate = MAZES * MAZE_STATES / (time.perf_counter() - began)
    return rate, [(f.error, f.orbit, f.orbits.state.numpy()) for f in found]


def basins(ours, plain):
    """Each orbit's share of the states, by both methods."""
    known = torch.from_numpy(np.concatenate([ours[2], plain[2]]))
    leaders, group = group_states(known, MAX_ORBITS)
    shares = [
        np.bincount(group[first + orbit[orbit >= 0]], minlength=len(leaders)) / len(orbit)
        for first, orbit in ((0, ours[1]), (len(ours[2]), plain[1]))
    ]
    return {
        "rayexp": shares[0].tolist(),
        "plain": shares[1].tolist(),
        "closed": float(np.mean(ours[0] <= TOLERANCE)),
    }


def run():
    policy = rayexp.load_policy("maze-ppo-gru")
    found = Subject(policy, AnalyzeConfig()).orbits(Agent(policy), pick_levels("test", 128, 0))
    orbits = [orbit for orbit in found if orbit]
    orbit, orbits = next(o for o in orbits if len(o.drive) == PERIOD), orbits[:MAZES]

    trials = [(alone(stepping, orbit, _TRIAL_STATES, **setup)[0], setup) for setup in _SETUPS]
    best = {setup["library"]: setup for _, setup in sorted(trials, key=lambda trial: trial[0])}
    rate, ends = alone(stepping, orbit, STATES, library="rayexp")
    peers, difference = {}, 0
    for library, setup in best.items():
        peers[library], theirs = alone(stepping, orbit, STATES, **setup)
        difference = max(difference, float(np.median(np.abs(theirs - ends).max(1))))
    steps = {"headline": True, "unit": "steps/s", "rayexp": rate, "peers": peers}

    fastest = max(peers, key=peers.get)
    rate, ours = alone(probed, orbits, [random_states(MAZE_STATES, k) for k in range(MAZES)])
    plain_rate, plain_ends = alone(iterated, orbits, **best[fastest])
    # Closed states are grouped into orbits in the same way for both.
    mazes = list(map(basins, ours, alone(probed, orbits, plain_ends)[1], strict=True))
    shares = np.concatenate([[maze["rayexp"], maze["plain"]] for maze in mazes], 1)
    closure = {
        "headline": False,
        "unit": "states/s",
        "rayexp": rate,
        "peers": {fastest: plain_rate},
        "same_orbits": bool(((shares[0] > 0) == (shares[1] > 0)).all()),
        "largest_share_difference": float(np.abs(shares[0] - shares[1]).max()),
        "basins": mazes,
    }
    steps |= {"setups": best, "median_state_difference": difference}
    return {"cases": {"steps": steps, "closure": closure}}
