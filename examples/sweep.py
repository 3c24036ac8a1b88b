"""Finds ES's noise and learning rate for a small maze, then analyses the winner.

python examples/sweep.py
"""

from ray import tune

import rayexp

found = rayexp.sweep(
    "maze-es-gru",
    {"es.sigma": tune.loguniform(0.01, 0.3), "es.learning_rate": tune.loguniform(0.005, 0.1)},
    overrides={"env.size": 5, "es.population": 64, "es.trial_steps": 80, "stop.iterations": 45},
    num_samples=4,
    metric="final_spl",
    search_alg="optuna",
    scheduler="asha",
)
print(found.table.drop(columns=["run", "error"]))
print("Test final_spl:", rayexp.evaluate(found.best).final_spl)
cycles = rayexp.analyze(found.best, overrides={"levels": 32}, only="cycles")["cycles"]
print("Levels with a solving cycle:", cycles.solves)
