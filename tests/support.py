"""Small training settings, and comparisons that several test files share."""

import torch

SMALL_MAZE = {"env.size": 5, "env.timeout": 30, "model.hidden_size": 16}
SMALL = {
    "es": SMALL_MAZE | {"es.population": 16, "es.trials": 3, "es.trial_steps": 40},
    "ppo": SMALL_MAZE
    | {
        "ppo.trials": 7,
        "ppo.trial_steps": 24,
        "ppo.sequence_length": 8,
        "ppo.minibatches": 3,
        "ppo.epochs": 2,
    },
}
SMALL_ANALYSES = {
    "workers": 0,
    "cycles.max_steps": 300,
    "cycles.max_period": 128,
    "orbits.max_steps": 2000,
    "orbits.audit_steps": 200,
    "stability.steps": 100,
    "perturbation.steps": 200,
    "probe.states": 20,
    "alignment.cycles": 20,
    "alignment.rsa_samples": 100,
    "injection.steps": 100,
    "emergence.checkpoints": 2,
}


def arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def same_weights(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)
