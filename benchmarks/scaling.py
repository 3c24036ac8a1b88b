"""ES, the probe and the megatuner on two workers against one, and what the driver spends on each.

The projections assume workers as fast as this machine's cores, on a network of `NETWORK`.
"""

import pickle
import time
from contextlib import closing
from statistics import median
from unittest.mock import patch

import numpy as np

import rayexp
from benchmarks.timing import alone, training_rate
from rayexp.loading import train_config

POPULATION, WORKERS = 16_384, (16, 64, 128, 256, 512)
NETWORK = {"bytes_per_second": 1.25e9, "round_trip_seconds": 1e-3}


def es_config(overrides):
    return train_config("maze-es-gru", {"curriculum.first_size": None} | overrides)


def es_rate(workers):
    config = es_config({"es.population": 1024, "workers": workers})
    return training_rate(config, 10, weights=rayexp.load_policy("maze-es-gru").state_dict())


class Instant:
    """A worker that answers at once, which leaves only the driver's work to time."""

    def __init__(self, config):
        self._scores = np.random.default_rng(0).random(config.es.population).tobytes()

    def score_packed(self, mean, sigma, generation, first, seeds):
        return self._scores[16 * first : 16 * first + 2 * len(seeds)], 1


def es_projection():
    """A generation lasts for the driver's work, the network's, and then the slowest share."""
    from rayexp import pool
    from rayexp.training.es_actors import ESTrainer

    policy = rayexp.load_policy("maze-es-gru")
    policy.config = config = es_config({"es.population": POPULATION, "workers": 1})

    def launch(granted, _, *arguments, real=pool.launch):
        return real(granted, Instant, *arguments)

    with patch.object(pool, "launch", launch), closing(ESTrainer(policy, 0, {})) as trainer:
        scorer, mean = trainer._scorer, trainer._mean.numpy().copy()
        seeds, tiles = scorer.noise.seeds(0, POPULATION // 2), []
        for first in [0, *range(0, len(seeds), scorer.tile_pairs)]:
            began = time.thread_time()
            scorer.score(mean, config.es.sigma, 0, first, seeds[first : first + scorer.tile_pairs])
            tiles.append(time.thread_time() - began)
        tiles = np.array(tiles[1:])
        trainer.iterate()
        (actor,), projected = trainer._pool._ready, {}
        for workers in WORKERS:
            trainer._pool._ready, spent = [actor] * workers, []
            for _ in range(15):
                began = time.process_time()
                trainer.iterate()
                spent.append(time.process_time() - began)
            sent = mean.nbytes + seeds.nbytes // workers
            network = workers * sent / NETWORK["bytes_per_second"] + NETWORK["round_trip_seconds"]
            slowest = max(share.sum() for share in np.array_split(tiles, workers))
            projected[workers] = {
                "mean_share_seconds": tiles.sum() / workers,
                "slowest_share_seconds": slowest,
                "driver_seconds": median(spent),
                "bytes_to_each": sent,
                "bytes_from_each": 8 * POPULATION // workers,
                "efficiency": tiles.sum() / workers / (slowest + median(spent) + network),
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

    marks, sizes = [], []

    def watched(work, *arguments, real=shards.on_ray_data, **keywords):
        sizes.append(len(cloudpickle.dumps(work)))
        received = 0
        for shard, content in real(work, *arguments, **keywords):
            yield shard, content
            received += len(content)
            marks.append((len(marks) + 1, received, time.perf_counter(), time.process_time()))

    with patch.object(shards, "on_ray_data", watched):
        settings = {"workers": workers, "probe.levels": 60, "probe.states": 120_000}
        rayexp.analyze(rayexp.load_policy("maze-es-gru"), overrides=settings, only="probe")
    return measured(marks[len(marks) // 5 :], workers, sizes[0])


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
    cases["es"]["projected"] = alone(es_projection)
    for name, case in ("probe", probe), ("megatune", megatune):
        one, two = (alone(case, workers) for workers in (1, 2))
        rates = {"rayexp": two.pop("rate"), "peers": {"1 worker": one["rate"]}}
        cases[name] = {"headline": True, **rates, **two}
    return {"unit": "steps, shards and candidates per second", "cases": cases}
