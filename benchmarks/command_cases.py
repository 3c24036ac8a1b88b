"""The commands that `benchmarks commands` times, and the files that they read."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

MAZE = "env.size=25 env.timeout=1000 model.hidden_size=48"
GAME = "scoring.levels=16 scoring.validation_levels=8"
QUICK = "levels=16 cycles.max_steps=2000 orbits.audit_steps=1000 perturbation.steps=500"
QUICK += " probe.levels=2 probe.states=100 injection.steps=200 emergence.checkpoints=2"
SOME = "--only cycles,probe,alignment levels=32 probe.levels=4 probe.states=200 alignment.cycles"
GRU = "analyze gru48 --only"


class Case(NamedTuple):
    """`words` has a `{}` for the size: `small`, `usual`, or ten times that."""

    words: str
    unit: str
    small: int
    usual: int
    has_workers: bool = True

    def at(self, size):
        return self.words.format(size).split()


CASES = {
    "evaluate, GRU": Case("evaluate maze-ppo-gru levels={}", "mazes", 64, 1024),
    "evaluate, Mamba": Case("evaluate maze-ppo-mamba levels={}", "mazes", 64, 1024),
    "evaluate, Procgen": Case("evaluate coinrun-ppo-gru episodes=1 levels={}", "levels", 16, 500),
    "evaluate, sb3 on Gymnasium": Case(
        "evaluate sb3.zip --format sb3 --env CartPole-v1 levels={}", "levels", 16, 100
    ),
    "train, PPO": Case(
        f"train maze-ppo-gru {MAZE} ppo.trial_steps=1000 stop.iterations=5 ppo.trials={{}}",
        *("trials", 16, 128),
    ),
    "train, ES": Case(
        f"train maze-es-gru {MAZE} curriculum.first_size=null stop.iterations=5 es.population={{}}",
        *("members", 32, 512),
    ),
    "train, PPO on Procgen": Case(
        f"train coinrun-ppo-gru {GAME} stop.iterations=1 ppo.trials={{}}", "trials", 4, 32
    ),
    "train, ES on Procgen": Case(
        f"train coinrun-es-gru {GAME} stop.iterations=1 es.population={{}}", "members", 8, 64
    ),
    "train, PPO on Gymnasium": Case(
        "train cartpole-ppo-gru stop.iterations={}", "iterations", 2, 48
    ),
    "analyze, all seven": Case(f"analyze gru48 {QUICK} alignment.cycles={{}}", "cycles", 50, 500),
    "analyze, cycles": Case(f"{GRU} cycles levels={{}}", "mazes", 32, 1024),
    "analyze, stability": Case(f"{GRU} stability stability.levels={{}}", "mazes", 16, 256),
    "analyze, perturbation": Case(f"{GRU} perturbation perturbation.levels={{}}", "mazes", 8, 64),
    "analyze, probe": Case(f"{GRU} probe probe.states={{}}", "states", 200, 100_000),
    "analyze, alignment": Case(f"{GRU} alignment alignment.cycles={{}}", "cycles", 200, 20_000),
    "analyze, injection": Case(
        f"{GRU} injection alignment.cycles=500 injection.levels={{}}", "mazes", 16, 512
    ),
    "analyze, emergence": Case(f"{GRU} emergence emergence.levels={{}}", "mazes", 16, 1024),
    "analyze, fixed_points": Case(f"{GRU} fixed_points fixed_points.starts={{}}", "starts", 8, 128),
    "analyze, spectrum": Case(f"{GRU} spectrum spectrum.steps={{}}", "steps", 30, 300),
    "analyze, RNN": Case(f"analyze maze-ppo-rnn {SOME}={{}}", "cycles", 50, 500),
    "analyze, Mamba": Case(f"analyze maze-es-mamba {SOME}={{}}", "cycles", 50, 500),
    "analyze, Procgen": Case(
        "analyze coinrun-ppo-gru --only alignment alignment.cycles={}", "cycles", 16, 100
    ),
    "analyze, sb3 on Gymnasium": Case(
        "analyze sb3.zip --format sb3 --env CartPole-v1 --only cycles levels={}", "levels", 8, 64
    ),
    "analyze, a recording": Case("analyze {}.npz", "trials", 50, 300, False),
    "compare": Case("compare gru48 lstm48 levels={}", "mazes", 64, 4096),
    "gallery": Case("gallery gru48 lstm48 --out gallery.png levels={}", "mazes", 4, 16),
    "sweep": Case(
        "sweep maze-es-gru es.sigma=uniform(0.02,0.1) stop.iterations=2 num_samples={}",
        *("runs", 2, 4),
    ),
    "can train": Case(
        "can train ring network.symbols=30 training.transitions={}", "transitions", 500, 5000
    ),
    "can table": Case("can table ring-published table.seeds={}", "seeds", 1, 5),
    "can megatune": Case(
        "can megatune ring-published search.candidates={}", "candidates", 20, 3000
    ),
}


def prepare(folder: Path):
    """Two trained agents of a width that nothing was tuned for, an sb3 model and recordings."""
    from sb3_contrib import RecurrentPPO

    import rayexp

    for core in "gru", "lstm":
        rayexp.train(
            "demo", {"model.core": core, "model.hidden_size": 48}, out=folder / f"{core}48"
        )
    small = {"lstm_hidden_size": 48}
    model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, policy_kwargs=small)
    model.learn(512).save(folder / "sb3.zip")
    random, case = np.random.default_rng(0), CASES["analyze, a recording"]
    for trials in case.small, case.usual, 10 * case.usual:
        rows, phases = (
            np.arange(trials)[:, None],
            np.arange(400) % random.integers(5, 50, (trials, 1)),
        )
        states, positions = (random.random((trials, 50, n), "f")[rows, phases] for n in (48, 2))
        np.savez(folder / f"{trials}.npz", states=states, positions=positions)
