import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rayexp import lyapunov_exponent
from rayexp.analysis.lyapunov import paired_exponents
from rayexp.analysis.systems import ClosedLoop
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Loop
from rayexp.custom_models.policy import Policy
from rayexp.envs.maze import Maze

HALF = torch.tensor([[0.5]])


def henon(state, _):
    x, y = state.unbind(1)
    return torch.stack([1 - 1.4 * x * x + y, 0.3 * x], 1)


@pytest.mark.parametrize(
    ("step", "state", "exponent", "tolerance"),
    [
        (lambda h, _: 0.5 * h + 1, [0.0], -math.log(2), 1e-6),
        (lambda h, _: h @ HALF + 1, [0.0], -math.log(2), 1e-3),  # single precision only
        (lambda x, _: 4 * x * (1 - x), [0.3], math.log(2), 0.01),
        (lambda x, _: 3.2 * x * (1 - x), [0.3], math.log(0.16) / 2, 0.02),
        (henon, [0.1, 0.1], 0.419, 0.03),
        (lambda h, _: 3 * h, [1.0], math.log(3), 1e-6),  # overflows on the way
        (lambda h, _: 0 * h, [1.0], -math.inf, 0),
    ],
)
def test_maps_with_known_exponents(step, state, exponent, tolerance):
    found = lyapunov_exponent(step, torch.tensor(state))
    assert found == pytest.approx(exponent, abs=tolerance)


def test_stable_steps_can_have_a_positive_exponent():
    shear = torch.tensor([[0.5, 2], [0, 0.5]])

    def step(state, matrix):
        return (matrix @ state[..., None])[..., 0]

    found = lyapunov_exponent(step, [0.0, 0.0], torch.stack([shear, shear.T]))
    assert found == pytest.approx(math.log(4.486) / 2, abs=5e-3)


@given(st.lists(st.floats(0.05, 1.5), min_size=1, max_size=4))
def test_a_driven_gain_has_its_mean_logarithm(gains):
    drive = torch.tensor(gains, dtype=torch.float64)[:, None]
    found = lyapunov_exponent(lambda h, gain: gain * h + 1, [0.0], drive, steps=24)
    assert found == pytest.approx(np.log(gains).mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"steps": 0}, "steps"), ({"state": [math.nan]}, "NaN"), ({"state": [[1], [2]]}, "state")],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        lyapunov_exponent(**{"step": lambda h, _: h, "state": [1.0]} | arguments)


@pytest.mark.parametrize("forget", [False, True])
def test_clearing_memory_is_not_counted_as_contraction(forget):
    policy = Policy(14, 4, hidden_size=3).double().requires_grad_(False)
    policy.core.weight_hh.zero_()
    for part in policy.core.weight_ih, policy.core.bias_ih, policy.core.bias_hh:
        part[3:6] = 0  # the update gate keeps exactly half
    levels = np.tile(np.arange(5), 2)
    loop = Loop(Agent(policy), Maze(timeout=7), levels, forget_failures=forget)
    pairs = paired_exponents(ClosedLoop(loop), 70, np.random.default_rng(0))
    assert pairs.exponent == pytest.approx([-math.log(2)] * 5, abs=1e-5)
    assert pairs.steps.min() == (60 if forget else 70)
