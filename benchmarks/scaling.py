"""ES, the probe and the megatuner on two workers against one, and what the driver spends on each.

The projections assume workers as fast as this machine's cores, on a network of 10 Gbit/s.
"""

import math
import pickle
import time
from contextlib import closing
from unittest.mock import patch

import numpy as np
import torch

import rayexp
from benchmarks.es import HEAD_START, WORKLOAD, weights_after
from benchmarks.timing import alone, training_rate
from rayexp.loading import train_config

POPULATION, WORKERS = 16_384, (16, 64, 256)
BYTES_PER_SECOND, ROUND_TRIP_SECONDS = 1.25e9, 5e-4


def es_config(overrides):
    return train_config("maze-es-gru", {"curriculum.first_size": None} | overrides)


def bundled_weights():
    return {k: w.numpy() for k, w in rayexp.load_policy("maze-es-gru").state_dict().items()}


def es_rate(workers):
    config = es_config({"es.population": 1024, "workers": workers})
    return training_rate(config, 10, weights=rayexp.load_policy("maze-es-gru").state_dict())


class Instant:
    """A worker that answers at once, which leaves only the cost of calls to time."""

    def __init__(self, config, tile_pairs):
        self._scores = np.random.default_rng(0).random(config.es.population).tobytes()
        self._size, self.clock = 16 * tile_pairs, time.process_time

    def score_tiles(self, tiles, mean, sigma, generation):
        return self._scores[self._size * tiles.start : self._size * tiles.stop], 1


def tile_seconds(config, weights):
    """Of a whole generation. Each is the least of two timings, to leave out this host's pauses."""
    from rayexp.policies import RunPolicy
    from rayexp.training.fitness import Scorer

    scorer, policy = Scorer(config), RunPolicy(config)
    policy.load_state_dict({name: torch.as_tensor(weight) for name, weight in weights.items()})
    mean = scorer.tying.read(policy).numpy().tobytes()
    seconds = np.empty((2, POPULATION // 2 // scorer.tile_pairs))
    torch.set_num_threads(1)
    for repeat, tile in np.ndindex(seconds.shape):
        began = time.thread_time()
        scorer.score_tiles(range(tile, tile + 1), mean, config.es.sigma, 0)
        seconds[repeat, tile] = time.thread_time() - began
    return seconds.min(0), scorer.tile_pairs, len(mean)


def es_projection(overrides, weights):
    """A generation is the driver's work, a leader's, the network's and the slowest share, in turn.

    One real actor stands for every team's leader, and another for every member.
    """
    import ray

    from rayexp import pool
    from rayexp.policies import RunPolicy
    from rayexp.training.es_actors import ESTrainer

    config = es_config(overrides | {"es.population": POPULATION, "workers": 2})
    (tiles, tile_pairs, sent), projected = tile_seconds(config, weights), {}

    def launch(granted, kind, config, *_, real=pool.launch):
        return real(granted, Instant, config, tile_pairs)

    with patch.object(pool, "launch", launch), closing(ESTrainer(RunPolicy(config), 0, {})) as es:
        es.iterate()
        leader, member = es._pool._ready
        for workers in WORKERS:
            size = math.isqrt(workers) if workers > pool.DIRECT else 1
            es._pool._ready = [leader, *[member] * (size - 1)] * (teams := workers // size)
            es._pool._teams, spent = [], []
            for _ in range(15):
                began = ray.get(leader.call.remote("clock")), time.process_time()
                es.iterate()
                driver = time.process_time() - began[1]
                spent.append((driver, (ray.get(leader.call.remote("clock")) - began[0]) / teams))
            driver, leading = np.median(spent, 0)
            hops = 1 + (size > 1)
            network = (teams + size - 1) * sent / BYTES_PER_SECOND + hops * ROUND_TRIP_SECONDS
            slowest = max(share.sum() for share in np.array_split(tiles, workers))
            projected[workers] = {
                "mean_share_seconds": tiles.sum() / workers,
                "slowest_share_seconds": slowest,
                "driver_seconds": driver,
                "leader_seconds": leading,
                "network_seconds": network,
                "bytes_to_each": sent,
                "bytes_from_each": 8 * POPULATION // workers,
                "efficiency": tiles.sum() / workers / (slowest + driver + leading + network),
            }
    return projected


def measured(marks, workers, sent):
    """From `(units, bytes received, clock, driver's CPU)` at the start and at each result."""
    units, received, seconds, driver = np.subtract(marks[-1], marks[0]).tolist()
    jobs = len(marks) - 1
    return {
        "rate": units / seconds,
        "jobs": jobs,
        "worker_seconds_per_job": seconds * workers / jobs,
        "driver_seconds_per_job": driver / jobs,
        "bytes_to_each_job": sent,
        "bytes_from_each_job": round(received / jobs),
        "driver_saturates_at_workers": round(seconds * workers / driver),
    }


def probe(workers):
    from ray import cloudpickle

    from rayexp.analysis import shards
    from rayexp.cluster import connected

    marks, sizes = [], []

    def watched(work, *arguments, real=shards.on_ray_data, **keywords):
        sizes.append(len(cloudpickle.dumps(work)))
        received = 0
        marks[:] = [(0, 0, time.perf_counter(), time.process_time())]
        for shard, content in real(work, *arguments, **keywords):
            yield shard, content
            received += len(content)
            marks.append((len(marks), received, time.perf_counter(), time.process_time()))

    with patch.object(shards, "on_ray_data", watched), connected(workers):
        for drives, states in (4, 400), (20, 100_000):  # the first starts the workers
            settings = {"workers": workers, "probe.levels": drives, "probe.states": states}
            rayexp.analyze(rayexp.load_policy("maze-ppo-rnn"), overrides=settings, only="probe")
    return measured(marks, workers, sizes[-1])


def megatune(workers):
    from rayexp.can.config import can_config
    from rayexp.cluster import connected
    from rayexp.custom_models.attractor.simulation import compile_kernels
    from rayexp.tuning.megatuner import stages
    from rayexp.tuning.on_tune import run_on_tune
    from rayexp.tuning.staged import Journal, Search

    marks, sizes = [], []

    class Clock(Journal):
        """Starts when the first stage ends, by which time the workers are up."""

        def scored(self, stage, results, done, total):
            if marks:
                sizes.append(len(pickle.dumps([(each.index, each.candidate) for each in results])))
                counts = marks[-1][0] + len(results), marks[-1][1] + len(pickle.dumps(results))
                marks.append((*counts, time.perf_counter(), time.process_time()))

        def ranked(self, stage, ranking):
            if not marks:
                marks.append((0, 0, time.perf_counter(), time.process_time()))

    compile_kernels()
    with connected(workers):
        run_on_tune(Search(stages(can_config("ring", {}), None), Clock()), workers)
    return measured(marks, workers, round(np.mean(sizes)))


def run():
    one, two = (alone(es_rate, workers) for workers in (1, 2))
    cases = {"es": {"headline": True, "rayexp": two, "peers": {"1 worker": one}}}
    wide = alone(weights_after, es_config(WORKLOAD), HEAD_START)
    cases["es"]["projected"] = {
        "preset": alone(es_projection, {}, bundled_weights()),
        "width_128": alone(es_projection, WORKLOAD, wide),
    }
    for name, case in ("probe", probe), ("megatune", megatune):
        one, two = (alone(case, workers) for workers in (1, 2))
        rates = {"rayexp": two.pop("rate"), "peers": {"1 worker": one["rate"]}}
        cases[name] = {"headline": True, **rates, **two}
    return {"unit": "steps, shards and candidates per second", "cases": cases}
