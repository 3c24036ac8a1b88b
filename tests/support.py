"""Small training settings, and comparisons that several test files share."""

from pathlib import Path

import torch

from rayexp.tracking import tracking_uri

EXAMPLES = Path(__file__).parents[1] / "examples"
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
SMALL_GAME = {
    "env.timeout": 7,
    "model.hidden_size": 8,
    "model.encoder_size": 8,
    "scoring.levels": 4,
    "scoring.validation_levels": 2,
}
SMALL_GAMES = {
    # In Starpilot even a few steps can differ in reward, which ES needs if it is to move.
    "es": SMALL_GAME
    | {"env.game": "starpilot", "env.timeout": 40}
    | {"es.population": 8, "es.trials": 3, "es.trial_steps": 40},
    "ppo": SMALL_GAME
    | {"ppo.trials": 5, "ppo.trial_steps": 24, "ppo.sequence_length": 4, "ppo.minibatches": 3},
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
SMALL_NETWORK = {
    "training.counts": 20,
    "training.transitions": 100,
    "test.repeats": 1,
    "test.free_steps": 300,
    "test.counts": 3,
}
SMALL_SEARCH = {
    "search.candidates": 4,
    "search.physics_keep": 2,
    "search.beta": "0.06, 0.1",
    "search.finalists": 1,
    "search.probe_seeds": 2,
}


def arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def same_weights(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def tracked_runs():
    """This folder's MLflow runs, by name."""
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri())
    runs = client.search_runs([client.get_experiment_by_name("rayexp").experiment_id])
    named = {run.info.run_name: run for run in runs}
    assert len(named) == len(runs)
    return named
