import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist
from sklearn.cross_decomposition import CCA
from sklearn.decomposition import PCA

from rayexp import align, potential_field
from rayexp.analysis.alignment import HeldOut, Side, Split
from rayexp.analysis.injection import canonical_basis, edited
from rayexp.analysis.pseudo import pseudo_centroids
from rayexp.analysis.similarity import distances, similarity


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def related(rows, correlations, sizes=(8, 6)):
    """Two mixed tables with these canonical correlations."""
    x, y, known = normal(rows, sizes[0]), normal(rows, sizes[1], seed=1), np.array(correlations)
    shared = slice(len(known))
    y[:, shared] = known * x[:, shared] + np.sqrt(1 - known**2) * y[:, shared]
    return x @ normal(sizes[0], sizes[0], seed=2) + 5, y @ normal(sizes[1], sizes[1], seed=3)


def test_the_field_of_one_point():
    field = potential_field([[1, 2]], shape=(5, 9), radius=5)
    assert field.shape == (5, 9)
    assert [field[1, 2], field[1, 4], field[4, 6], field[1, 8]] == pytest.approx([1, 0.6, 0, 0])


@given(
    st.lists(st.tuples(*[st.floats(-5, 25, width=32)] * 2), min_size=1, max_size=6),
    st.floats(0.5, 30),
    st.sampled_from([1, 2, 3, 1.5]),
)
def test_a_field_is_the_brightest_of_its_points(path, radius, norm):
    cells = np.indices((21, 18)).reshape(2, -1).T
    each = np.maximum(1 - cdist(cells, path, "minkowski", p=norm) / radius, 0)
    found = potential_field(path, (21, 18), radius, norm)
    assert found.ravel() == pytest.approx(each.max(1), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": []}, "not empty"),
        ({"path": [[1, 2, 3]]}, "length, 2"),
        ({"path": [[np.nan, 0]]}, "NaN"),
        ({"radius": 0}, "radius"),
        ({"norm": 0.5}, "norm"),
        ({"shape": (0, 3)}, "shape"),
    ],
)
def test_a_bad_field_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        potential_field(**{"path": [[0, 0]]} | arguments)


def test_known_correlations_are_found_and_only_they_are_significant():
    found = align(*related(20_000, [0.9, 0.6, 0.3]), modes=5)
    assert found.held_out == pytest.approx([0.9, 0.6, 0.3, 0, 0], abs=0.04)
    assert (found.p_values < 0.01).tolist() == [True, True, True, False, False]


def test_the_in_sample_figure_is_scikit_learns():
    x, y = related(500, [0.9, 0.7, 0.5])
    u, v = CCA(3, tol=1e-12).fit_transform(PCA(6).fit_transform(x), PCA(4).fit_transform(y))
    expected = [np.corrcoef(a, b)[0, 1] for a, b in zip(u.T, v.T, strict=True)]
    found = align(torch.from_numpy(x).requires_grad_(), y, 3, components=(6, 4))
    assert found.in_sample == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_low_rank_data_gives_its_rank_and_nothing_above_one(dtype):
    x = normal(100, 3).astype(dtype)
    found = align(x, np.stack([x[:, 0], x[:, 0] * 3 + 100, np.full(100, 7, dtype)], 1), modes=3)
    assert found.rank == 1
    for correlations in found.held_out, found.in_sample:
        assert correlations == pytest.approx([1])
        assert correlations <= 1


def test_constant_data_has_no_modes():
    found = align(normal(40, 3), np.full((40, 2), 0.1), groups=np.arange(40))
    assert (found.rank, found.held_out.size, found.p_values.size) == (0, 0, 0)


def test_noise_overfits_only_in_sample():
    found = align(normal(200, 50), normal(200, 50, seed=1))
    assert found.in_sample[0] == pytest.approx(0.86, abs=0.03)
    assert abs(found.held_out.mean()) < 0.15
    assert found.p_values.min() > 0.05


def test_duplicates_dont_leak_across_the_split():
    x, y = normal(120, 50).repeat(6, 0), normal(120, 50, seed=1).repeat(6, 0)
    x += 1e-3 * normal(720, 50, seed=2)
    kept_together = align(x, y)
    assert kept_together.groups == 120
    assert kept_together.p_values.min() > 0.05
    assert align(x, y, groups=np.arange(720)).held_out[0] > 0.9
    assert align(x, y, groups=[f"path {row // 6}" for row in range(720)]).held_out[0] < 0.5


def test_p_values_are_calibrated_with_groups_of_uneven_size():
    sizes, smallest = np.random.default_rng(0).geometric(0.2, 80), []
    for seed in range(100):
        x, y = (normal(80, 4, seed=2 * seed + k).repeat(sizes, 0) for k in (0, 1))
        smallest.append(align(x, y, modes=1).p_values.item())
    assert 0.08 <= np.mean(np.array(smallest) <= 0.2) <= 0.32


def test_repeating_a_held_out_sample_changes_nothing():
    x, y = related(80, [0.8])
    split = Split.of(np.arange(80), np.random.default_rng(0))
    sides = Side.of(x, split, 8), Side.of(y, split, 6)
    repeats = np.arange(len(split.test)).repeat(np.arange(len(split.test)) % 5 + 1)
    again = Split(split.train, split.test[repeats], split.test_group[repeats])
    once, often = (HeldOut(*sides, rows, 3).correlations() for rows in (split, again))
    assert often == pytest.approx(once)


def test_a_resample_is_the_correlation_of_the_groups_drawn():
    x, y = related(80, [0.8])
    split = Split.of(np.arange(80) // 2, np.random.default_rng(0))
    held = HeldOut(Side.of(x, split, 8), Side.of(y, split, 6), split, 1)
    weights = np.arange(held.groups) % 3
    u, v = (side[:, 0].repeat(weights[split.test_group]) for side in (held.neural, held.behavior))
    assert held.correlations(weights[None]).item() == pytest.approx(np.corrcoef(u, v)[0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"behavior": normal(19, 2)}, "20 rows"),
        ({"neural": np.full((20, 2), np.nan)}, "NaN"),
        ({"groups": [0, 1]}, "one label"),
        ({"groups": [0, 1] * 10}, "2 groups"),
        ({"modes": 0}, "modes"),
    ],
)
def test_bad_tables_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        align(**{"neural": normal(20, 2), "behavior": normal(20, 2, seed=1)} | arguments)


def test_similarity_is_the_correlation_of_distances_between_different_samples():
    x, y = related(30, [0.9, 0.9])
    pair, weights = (distances(x), distances(y)), np.arange(30) % 3
    assert similarity(*pair) == pytest.approx(np.corrcoef(pdist(x), pdist(y))[0, 1])
    drawn = [pdist(table.repeat(weights, 0)) for table in (x, y)]
    expected = np.corrcoef(*(d[drawn[0] > 0] for d in drawn))[0, 1]
    assert similarity(*pair, weights[None]).item() == pytest.approx(expected)


def test_pseudo_states_decode_to_their_actions_and_are_otherwise_noise():
    weight, bias, actions = normal(4, 32), 5 * normal(4, seed=1), np.arange(2000) % 4
    random = np.random.default_rng(2)
    states = pseudo_centroids(
        np.eye(4, dtype=int)[actions], np.ones(len(actions)), weight, bias, random
    )
    assert ((states @ weight.T + bias).argmax(1) == actions).all()
    unread = np.linalg.svd(weight).Vh[4:].T
    assert (states @ unread).var() == pytest.approx(1, abs=0.03)
    means = pseudo_centroids(np.full((2000, 4), 4), np.full(2000, 16), weight, bias, random)
    assert (means @ unread).var() == pytest.approx(1 / 16, rel=0.03)


def test_an_injection_edits_only_the_modes_that_it_names():
    x, y = related(3000, [0.99, 0.98])
    basis = canonical_basis(x, y, (8, 6))
    assert basis.project(x) @ basis.backward + basis.mean == pytest.approx(x)
    before = basis.project(x)
    after = {k: basis.project(v) for k, v in edited(x, basis, 2, np.random.default_rng(4)).items()}
    assert after["keep_top"][:, :2] == pytest.approx(before[:, :2])
    assert after["remove_top"][:, 2:] == pytest.approx(before[:, 2:])
    # Noise is on the variates' scale, and the random subspace has the same rank as the top.
    for name, kept in ("keep_top", 2), ("remove_top", 6), ("keep_random", 2), ("remove_random", 6):
        assert after[name].var() == pytest.approx(1, abs=0.05)
        assert (after[name] * before).sum(1).mean() == pytest.approx(kept, abs=0.2)
    restored = after["remove_top"] @ basis.backward
    assert align(restored, y).held_out.max() < 0.15
