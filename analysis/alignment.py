"""How well two descriptions of the same samples align, on samples that the fit has not seen."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rayexp.analysis.canonical import Matrix, Moments, canonical, project
from rayexp.custom_models.loop import Integers

COMPONENTS = 128, 50
PERMUTATIONS = 999
MIN_GROUPS = 4
MAX_COLUMNS = 2**14


@dataclass(frozen=True)
class Alignment:
    """Each array has an entry for each mode, and there are no more modes than `rank`.

    `held_out` is fitted on three quarters of the groups and measured on the rest, each with the
    same weight. `in_sample` is the paper's figure: fitted and measured on all rows. `p_values`
    compare each held-out mode with the best mode of each permutation of the groups, and none is
    below that of an earlier mode.
    """

    held_out: Matrix
    in_sample: Matrix
    p_values: Matrix
    rank: int
    groups: int
    null: Matrix = field(repr=False)  # [permutations, modes]


class Split(NamedTuple):
    """The rows to fit and to test on, and each test row's group, numbered from 0."""

    train: Integers
    test: Integers
    test_group: Integers

    @classmethod
    def of(cls, groups: Integers, random: np.random.Generator) -> "Split":
        """Hold out a quarter of the `groups`, which are numbered from 0."""
        count = groups.max() + 1
        place = random.permutation(count)[groups]
        held = place < max(count // 4, 2)
        return cls(np.flatnonzero(~held), np.flatnonzero(held), place[held])


class Side(NamedTuple):
    """One description's whitened components, fitted on the training rows, and on all if asked."""

    scores: Matrix
    whole: Matrix | None = None

    @classmethod
    def of(cls, data: NDArray[Any], split: Split, components: int, whole: bool = False) -> "Side":
        moments = Moments.of(data, split.train)
        bases = [moments.whitening(components)]
        if whole:
            bases.append(moments.joined(Moments.of(data, split.test)).whitening(components))
        return cls(*project(data, *bases))


class HeldOut:
    """The canonical variates of the test rows, `[rows, modes]`, as `neural` and `behavior`.

    In their correlations, every group has the same weight. Otherwise the few commonest paths would
    move the result, by which side of the split they fell on, further than its interval shows.
    """

    def __init__(self, neural: Side, behavior: Side, split: Split, modes: int) -> None:
        x, y = neural.scores, behavior.scores
        fitted, left, right = canonical(x[split.train], y[split.train])
        self.rank, modes = len(fitted), min(modes, len(fitted))
        self.neural = u = x[split.test] @ left[:, :modes]
        self.behavior = v = y[split.test] @ right[:, :modes]
        u, v = u - u.mean(0), v - v.mean(0)
        terms = np.ones_like(u), u, v, u * u, v * v, u * v
        self.groups = int(split.test_group.max()) + 1
        shares = 1 / np.bincount(split.test_group)[split.test_group]
        members = coo_array((shares, (split.test_group, np.arange(len(u))))).tocsr()
        self._sums = np.stack([members @ term for term in terms], 1)

    def correlations(self, weights: Matrix | None = None) -> Matrix:
        """Of each mode; or `[resamples, modes]`, with each group counted `weights` times."""
        sums = self._sums.sum(0) if weights is None else np.tensordot(weights, self._sums, 1)
        return pearson(*np.moveaxis(sums, -2, 0))

    def permuted(self, random: np.random.Generator) -> tuple[Matrix, Matrix]:
        """The null correlations of the groups' means, with behaviour shuffled, and p-values."""
        n, u, v = self._sums[:, :3].transpose(1, 2, 0).copy()
        totals = [term.sum(1) for term in (n, u, v, u * u, v * v)]
        found = pearson(*[*totals, _shuffled_products(u, v, PERMUTATIONS, random)])
        # The first is unshuffled, and counts itself.
        best = found.max(1, initial=-1)
        return found[1:], np.maximum.accumulate((best[:, None] >= found[0] - 1e-12).mean(0))


def align(
    neural: ArrayLike,
    behavior: ArrayLike,
    modes: int = 10,
    groups: ArrayLike | None = None,
    *,
    components: tuple[int, int] = COMPONENTS,
    seed: int = 0,
) -> Alignment:
    """PCA and CCA of two arrays with a row for each sample; further axes are flattened.

    Rows with one label in `groups` stay on one side of the split. Without `groups`, rows that are
    identical in either array do. `components` limits each array's principal components.
    """
    x, y = _table(neural, "neural"), _table(behavior, "behavior")
    if len(x) != len(y):
        raise ValueError(f"neural has {len(x)} rows and behavior has {len(y)}. They must match.")
    if min(modes, *components) < 1:
        raise ValueError(f"modes={modes} and components={components} must be at least 1.")
    if groups is None:
        labels = identical_rows(x, y)
    elif (given := np.asarray(groups)).shape == (len(x),):
        labels = np.unique(given, return_inverse=True)[1]
    else:
        raise ValueError(f"groups must have one label for each of the {len(x)} rows.")
    if (count := int(labels.max()) + 1) < MIN_GROUPS:
        raise ValueError(
            f"The rows form {count} groups, and holding some out needs {MIN_GROUPS}. Identical "
            "rows are one group, unless groups= says otherwise."
        )
    random = np.random.default_rng(seed)
    split = Split.of(labels, random)
    sides = [Side.of(data, split, k, True) for data, k in zip((x, y), components, strict=True)]
    held = HeldOut(sides[0], sides[1], split, modes)
    null, p_values = held.permuted(random)
    paper = in_sample(*sides)[: len(p_values)]
    return Alignment(held.correlations(), paper, p_values, held.rank, count, null)


def in_sample(neural: Side, behavior: Side) -> Matrix:
    assert neural.whole is not None and behavior.whole is not None
    return canonical(neural.whole, behavior.whole)[0]


def identical_rows(*tables: NDArray[Any]) -> Integers:
    """Group labels, from 0, that join rows which are identical in any of `tables`."""
    rows, firsts = np.arange(len(tables[0])), []
    for table in tables:
        seen: dict[bytes, int] = {}
        firsts += [seen.setdefault(row.tobytes(), i) for i, row in enumerate(table)]
    ends = np.tile(rows, len(tables)), firsts
    links = coo_array((np.ones(len(firsts)), ends), (len(rows), len(rows)))
    return connected_components(links, directed=False)[1].astype(np.int64)


def pearson(n: Matrix, u: Matrix, v: Matrix, uu: Matrix, vv: Matrix, uv: Matrix) -> Matrix:
    """From counts and sums. What doesn't vary correlates with nothing."""
    spreads = n * uu - u * u, n * vv - v * v
    varies = (spreads[0] > 1e-12 * n * uu) & (spreads[1] > 1e-12 * n * vv)
    product = np.where(varies, spreads[0] * spreads[1], np.inf)
    return ((n * uv - u * v) / np.sqrt(product)).clip(-1, 1)


def _table(values: ArrayLike, name: str) -> NDArray[Any]:
    table = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    if not table.ndim or not table.size or table.dtype.kind not in "fiub":
        raise ValueError(f"{name} must be an array of real numbers, with a row for each sample.")
    if not np.isfinite(table).all():
        raise ValueError(f"{name} has NaN or infinity in it.")
    if (columns := table[0].size) > MAX_COLUMNS:
        raise ValueError(f"{name} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}.")
    kind = np.float32 if table.dtype in (np.float16, np.float32) else np.float64
    return np.ascontiguousarray(table.reshape(len(table), -1), kind)


@njit(cache=True, nogil=True)
def _shuffled_products(u: Matrix, v: Matrix, count: int, random: np.random.Generator) -> Matrix:
    """Each row's dot product: as they are, and then for `count` orders of the columns of `v`."""
    modes, groups = v.shape
    products, order = np.zeros((count + 1, modes)), np.arange(groups).astype(np.uint32)
    for k in range(count + 1):
        for group in range(groups if k else 0):
            other = group + int(random.random() * (groups - group))
            order[group], order[other] = order[other], order[group]
        for mode in range(modes):
            product = 0.0
            for group in range(groups):
                product += u[mode, group] * v[mode, order[group]]
            products[k, mode] = product
    return products
