"""Fields and CCA for 20,000 of `maze-ppo-gru`'s cycles, against NumPy and scikit-learn."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

import rayexp
from benchmarks.timing import alone, median_rate
from rayexp.analysis.fields import potential_fields
from rayexp.runs import Run
from rayexp.studies.harvest import harvest
from rayexp.studies.shard_files import ShardFiles, matrix
from rayexp.studies.subject import Subject
from rayexp.studies.tiles import on_threads
from rayexp.study_config import AnalyzeConfig

SIDE, RADIUS, COMPONENTS, MODES = 21, 15.0, (128, 50), 10


def cycles():
    def spread(work, shards):
        return on_threads(lambda shard: (shard, work(shard)), shards, None)

    subject = Subject(rayexp.load_policy("maze-ppo-gru"), AnalyzeConfig())
    with TemporaryDirectory() as folder:
        harvest(subject, ShardFiles(Run(Path(folder)), spread, False, None))
        table = pq.read_table(f"{folder}/results/harvest")[: subject.config.alignment.cycles]
    paths = [flat.reshape(-1, 2) - flat[:2] + SIDE // 2 for flat in table["path"].to_numpy()]
    return matrix(table["centroid"]), paths


def ours(centroids, paths):
    """This also does the held-out fit and 999 permutations, which the peer is spared."""
    fields = potential_fields(paths, (SIDE, SIDE), RADIUS, 2)
    return rayexp.align(centroids, fields, MODES, components=COMPONENTS).in_sample


def peer(centroids, paths):
    from sklearn.cross_decomposition import CCA
    from sklearn.decomposition import PCA

    axis, fields = np.arange(SIDE, dtype=np.float32), np.empty((len(paths), SIDE, SIDE))
    for field, path in zip(fields, paths, strict=True):
        rows, columns = (axis - path.T[..., None].astype(np.float32)) ** 2
        nearest = (rows[:, :, None] + columns[:, None]).min(0)
        field[:] = np.maximum(1 - np.sqrt(nearest) / RADIUS, 0)
    tables = centroids.astype(float), fields.reshape(len(paths), -1)
    reduced = [PCA(k).fit_transform(x) for k, x in zip(COMPONENTS, tables, strict=True)]
    u, v = CCA(MODES).fit_transform(*reduced)
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(u.T, v.T, strict=True)])


def timed(function, centroids, paths, *, threads):
    from threadpoolctl import threadpool_limits

    found = []

    def iterate():
        with threadpool_limits(threads):
            found.append(function(centroids, paths))
        return len(paths)

    return median_rate(iterate, 5), found[-1]


def run():
    data = alone(cycles)
    rate, correlations = alone(timed, ours, *data, threads=None)
    peers, difference = {}, 0
    for threads in 1, None:
        name = f"scikit-learn, {threads or 'all'} threads"
        peers[name], theirs = alone(timed, peer, *data, threads=threads)
        difference = max(difference, float(np.abs(np.sort(theirs)[::-1] - correlations).max()))
    case = {"headline": True, "rayexp": rate, "peers": peers}
    case |= {"correlations": correlations.tolist(), "largest_difference": difference}
    return {"unit": "samples/s", "cases": {"alignment": case}}
