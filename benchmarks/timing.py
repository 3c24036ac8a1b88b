"""What the benchmarks share: a fresh process for each contender, and one way of timing."""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from statistics import median


def alone(function, *arguments, **keywords):
    """Call in a new process, so that one library's threads don't slow the next."""
    print(function.__module__, function.__name__, keywords, file=sys.stderr)
    with ProcessPoolExecutor(1, get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def median_rate(iterate, repeats, warm_up=1):
    """Units per second, where `iterate` returns the units that it did. Compiling is left out."""
    rates = []
    for _ in range(warm_up + repeats):
        began = time.perf_counter()
        units = iterate()
        rates.append(units / (time.perf_counter() - began))
    return median(rates[warm_up:])


def training_rate(config, repeats, *, weights=None, units=None):
    """rayexp's rate through the trainer that `rayexp train` uses: in steps, or in `units`."""
    from rayexp.policies import RunPolicy
    from rayexp.training.session import make_trainer

    policy = RunPolicy(config)
    if weights:
        policy.load_state_dict(weights)
    with closing(make_trainer(policy, 0, {})) as trainer:

        def iterate():
            steps = trainer.iterate()["steps"]
            return units or steps

        return median_rate(iterate, repeats, warm_up=2)
