"""Each core at widths that nothing was tuned for, beside torch doing the network's share alone.

The peers have no environment, loss or optimiser, so no trainer built on them could be as fast.
"""

from itertools import product

import torch
from joblib import cpu_count

from benchmarks.timing import alone, median_rate, training_rate
from rayexp.loading import train_config

CORES, WIDTHS, INPUTS = ("rnn", "gru", "lstm", "mamba"), (48, 200, 512), 14
TASK = {"env.size": 25, "env.timeout": 1000, "model.symmetric": False, "model.memory_bias": 0}
TASK |= {"curriculum.first_size": None, "workers": 0}
TRIALS, STEPS, MEMBERS, LEVELS = 32, 500, 32, 256


def config(method, core, width):
    sizes = {"ppo.trials": TRIALS, "ppo.trial_steps": STEPS, "ppo.minibatches": 2}
    if method == "es":
        sizes = {"es.population": MEMBERS, "es.trials": 16, "es.trial_steps": 100, "workers": None}
        sizes |= {"es.episodes": None, "es.patience": None}
    model = {"model.core": core, "model.hidden_size": width}
    return train_config(f"maze-{method}-gru", TASK | sizes | model)


def ours():
    from rayexp.cluster import connected
    from rayexp.policies import RunPolicy
    from rayexp.studies.evaluation import evaluate_policy
    from rayexp.study_config import EvaluateConfig

    rates = {}
    with connected(cpu_count()):
        for core, width in product(CORES, WIDTHS):
            for method in "ppo", "es":
                rates[method, core, width] = training_rate(config(method, core, width), 2)
            policy = RunPolicy(config("ppo", core, width))
            test = EvaluateConfig(env=policy.config.env, levels=LEVELS, steps=STEPS)

            def evaluate(policy=policy, test=test):
                return evaluate_policy(policy, test).levels * STEPS

            rates["evaluate", core, width] = median_rate(evaluate, 2)
    return rates


def library_step(core, width, batch):
    """A module, and a function of it that takes one step from the last."""
    from mambapy.mamba import MambaBlock, MambaConfig

    if core == "mamba":
        module, inputs = MambaBlock(MambaConfig(width, 1)), torch.randn(batch, width)
        state = torch.zeros(batch, 2 * width, 16), torch.zeros(batch, 2 * width, 3)
        return lambda: module.step(inputs, state)
    module = getattr(torch.nn, f"{core.upper()}Cell")(INPUTS, width)
    inputs = torch.randn(batch, INPUTS)
    state = module(inputs)
    return lambda: module(inputs, state)


def library_learning(core, width):
    """Steps per second of one pass forward to play, and one forward and back to learn."""
    from mambapy.mamba import MambaBlock, MambaConfig

    if core == "mamba":  # a tenth of the batch, since it keeps every state
        layer, inputs = MambaBlock(MambaConfig(width, 1)), torch.randn(3, STEPS, width)
    else:
        layer = getattr(torch.nn, core.upper())(INPUTS, width, batch_first=True)
        inputs = torch.randn(TRIALS // 2, STEPS, INPUTS)

    def learn():
        (layer(inputs) if core == "mamba" else layer(inputs)[0]).sum().backward()
        return inputs.shape[0] * STEPS

    return 1 / (
        1 / median_rate(learn, 2) + 1 / stepping([library_step(core, width, TRIALS)], TRIALS)
    )


@torch.no_grad()
def stepping(steps, batch):
    return median_rate(lambda: batch * len([step() for _ in range(10) for step in steps]), 3)


def peers():
    rates = {}
    for threads, core, width in product(range(1, cpu_count() + 1), CORES, WIDTHS):
        torch.set_num_threads(threads)
        # Members and tiles are independent, so single threads could fill every core.
        spread = cpu_count() if threads == 1 else 1
        found = {
            "ppo": library_learning(core, width),
            "es": spread * stepping([library_step(core, width, 16)], 16),
            "evaluate": spread * stepping([library_step(core, width, LEVELS // 2)], LEVELS // 2),
        }
        for work, rate in found.items():
            rates[work, core, width] = max(rate, rates.get((work, core, width), 0))
    return rates


def run():
    found, theirs = alone(ours), alone(peers)
    cases = {
        " ".join(map(str, key)): {"headline": True, "rayexp": rate, "peers": {"torch": theirs[key]}}
        for key, rate in found.items()
    }
    return {"unit": "steps/s", "cases": cases}
