"""Steps trained per second by whole PPO iterations, against stock RLlib and sb3-contrib."""

from benchmarks.timing import alone, training_rate
from rayexp.loading import train_config

WORKLOAD = {
    "model.hidden_size": 128,
    "ppo.trials": 64,
    "ppo.trial_steps": 400,
    "ppo.sequence_length": 100,
    "ppo.epochs": 4,
    "ppo.minibatches": 8,
}
# RLlib's own network has an LSTM and sees only the frame. Trials last the whole batch, as its do.
COINRUN = {"model.core": "lstm", "env.feedback": False, "ppo.episodes": 2**16}


def peer(library, config, **options):
    from benchmarks import ppo_peers

    return getattr(ppo_peers, library)(config, **options)


def coinrun():
    config = train_config("coinrun-ppo-gru", COINRUN)
    peers = {f"RLlib, {n} runners": alone(peer, "rllib", config, runners=n) for n in (0, 2)}
    return {"headline": True, "rayexp": alone(training_rate, config, 5), "peers": peers}


def run():
    def config(core):
        return train_config("maze-ppo-gru", WORKLOAD | {"model.core": core})

    peers = {}
    for runners in 0, 2:
        peers[f"RLlib, {runners} runners"] = alone(peer, "rllib", config("lstm"), runners=runners)
    for threads in 1, 2:
        peers[f"sb3-contrib, {threads} threads"] = alone(
            peer, "sb3", config("lstm"), threads=threads
        )
    cases = {
        core: {"headline": True, "rayexp": alone(training_rate, config(core), 10), "peers": peers}
        for core in ("gru", "lstm")
    }
    cases["coinrun"] = coinrun()
    preset = alone(training_rate, train_config("maze-ppo-gru", {}), 30)
    cases["preset"] = {"headline": False, "rayexp": preset, "peers": {}}
    return {"unit": "steps/s", "cases": cases}
