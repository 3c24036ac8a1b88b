"""Trials scored per second by whole ES generations at GRU-128, against evosax."""

import os
from contextlib import closing

from joblib import cpu_count

from benchmarks.timing import alone, training_rate
from rayexp.loading import train_config

GENERATIONS, HEAD_START = 10, 100
WORKLOAD = {
    "model.hidden_size": 128,
    "curriculum.first_size": None,
    "es.episodes": 4,
    "es.patience": 60,
    "es.sigma": 0.05,
    "es.learning_rate": 0.02,
    "es.anneal_iterations": 3000,
}
EVERY_STEP = {"es.episodes": None, "es.patience": None}


def weights_after(config, generations):
    from rayexp.policies import RunPolicy
    from rayexp.training.session import make_trainer

    policy = RunPolicy(config)
    with closing(make_trainer(policy, 0, {})) as trainer:
        for _ in range(generations):
            trainer.iterate()
    return {name: weight.numpy() for name, weight in policy.state_dict().items()}


def ours(config, weights):
    import torch

    tensors = {name: torch.from_numpy(weight) for name, weight in weights.items()}
    trials = config.es.population * config.es.trials
    return training_rate(config, GENERATIONS, weights=tensors, units=trials)


def evosax(config, weights):
    os.environ["JAX_NUM_CPU_DEVICES"] = str(cpu_count())
    from benchmarks.evosax_peer import rates

    return rates(config, weights)


def run():
    def config(overrides):
        return train_config("maze-es-gru", WORKLOAD | overrides)

    untrained, trained = (alone(weights_after, config({}), n) for n in (0, HEAD_START))
    cases = {}
    for name, overrides, weights in [
        ("untrained", {}, untrained),
        ("trained", {}, trained),
        ("every_step", EVERY_STEP, trained),
    ]:
        cases[name] = {
            "headline": not overrides,
            "rayexp": alone(ours, config(overrides), weights),
            "peers": alone(evosax, config(overrides), weights),
        }
    return {"unit": "trials/s", "cases": cases}
