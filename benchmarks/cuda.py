"""Each GPU path beside the same work on this machine's CPUs."""

import time

import rayexp
from benchmarks.timing import alone, training_rate
from rayexp.loading import train_config

TRAINING = {
    "maze-ppo-gpu": ("maze-ppo-gpu", {}),
    "maze-ppo-gpu, Mamba": ("maze-ppo-gpu", {"model.core": "mamba", "ppo.trials": 256}),
    "maze-es-gpu": ("maze-es-gpu", {}),
    "procgen-ppo-gpu": ("procgen-ppo-gpu", {"ppo.trials": 16, "ppo.trial_steps": 128}),
    "procgen-es-gpu": ("procgen-es-gpu", {"es.population": 256, "es.trial_steps": 64}),
}


def probe_rate(device, states=100_000):
    policy = rayexp.load_policy("maze-ppo-gru")
    settings = {"device": device, "workers": 8, "probe.states": states}
    began = time.perf_counter()
    rayexp.analyze(policy, None, settings, only="probe")
    return states / (time.perf_counter() - began)


def case(rate):
    return {"headline": True, "rayexp": rate("cuda"), "peers": {"CPU": rate("cpu")}}


def training(preset, settings):
    return case(lambda on: alone(training_rate, train_config(preset, settings | {"device": on}), 2))


def run():
    cases = {name: training(*workload) for name, workload in TRAINING.items()}
    cases["probe"] = case(lambda device: alone(probe_rate, device))
    return {"unit": "steps/s; for the probe, states/s", "cases": cases}
