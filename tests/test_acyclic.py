"""Fixed points and Lyapunov spectra, against known answers."""

import itertools
import runpy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rayexp
from rayexp.custom_models.kernels.threads import one_torch_thread
from tests.support import EXAMPLES


def henon(state, _):
    x, y = state.unbind(1)
    return torch.stack([1 - 1.4 * x**2 + y, 0.3 * x], 1)


def test_the_henon_map_has_its_known_exponents_and_two_saddles():
    exponents = rayexp.lyapunov_spectrum(henon, [0.1, 0.1], steps=10_000)
    assert exponents == pytest.approx([0.419, -1.623], abs=0.01)
    assert exponents.sum() == pytest.approx(np.log(0.3))
    found = rayexp.fixed_points(henon, np.random.default_rng(0).uniform(-2, 2, (30, 2)))
    assert sorted(found.states[found.fixed, 0].tolist()) == pytest.approx(
        sorted(np.roots([1.4, 0.7, -1]))
    )
    assert not found.stable.any()


@given(st.integers(0, 999), st.integers(1, 5))
def test_a_linear_maps_exponents_and_fixed_point_follow_from_its_matrix(seed, size):
    random = np.random.default_rng(seed)
    turn, values = np.linalg.qr(random.normal(size=(size, size))).Q, 0.9 * 0.5 ** np.arange(size)
    matrix = torch.from_numpy(
        turn @ (np.diag(values) + np.triu(random.random((size, size)), 1) / 9) @ turn.T
    )
    push = torch.from_numpy(random.normal(size=size))

    def step(state, given):
        return state @ matrix.T + given

    exponents = rayexp.lyapunov_spectrum(step, push, push[None], steps=100, count=max(size - 1, 1))
    assert exponents == pytest.approx(np.log(values[: len(exponents)]), abs=0.02)
    found = rayexp.fixed_points(step, random.normal(size=(3, size)), push)
    torch.testing.assert_close(
        found.states, torch.linalg.solve(torch.eye(size) - matrix, push)[None]
    )
    assert found.eigenvalues[0] == pytest.approx(values)
    assert (found.stable.tolist(), found.found.tolist()) == ([True], [3])


def test_the_ghost_of_a_saddle_node_is_slow_and_not_fixed():
    found = rayexp.fixed_points(lambda x, _: x + 0.01 + x**2, [[-0.5], [0.3]])
    assert (found.fixed.tolist(), found.stable.tolist()) == ([False], [False])
    assert found.speed == pytest.approx([0.01], rel=1e-3)


@one_torch_thread()
def test_a_gru_trained_on_the_flip_flop_has_one_stable_point_for_each_memory():
    made = runpy.run_path(EXAMPLES / "flip_flop.py")
    bits = made["head"](made["found"].states[made["found"].stable]).round().tolist()
    assert sorted(map(tuple, bits)) == list(itertools.product([-1, 1], repeat=3))


def test_they_run_on_a_bundled_agent():
    sizes = {"fixed_points.inputs": 2, "fixed_points.starts": 8, "spectrum.steps": 40}
    found = rayexp.analyze(
        rayexp.load_policy("maze-es-gru"), None, sizes, only="fixed_points,spectrum"
    )
    assert len(found["spectrum"].exponents) == 32
    assert found["spectrum"].untrained_exponents[0] < found["spectrum"].largest
    assert found["fixed_points"].inputs[0].untrained_stable == 1
    wide = rayexp.analyze(rayexp.load_policy("maze-ppo-mamba"), only="fixed_points")
    assert "at most 1,024" in wide["fixed_points"].needs
