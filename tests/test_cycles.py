import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rayexp
from rayexp import find_cycle
from rayexp.analysis.closed_loop import closed_loop_cycles
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.loop import Loop
from rayexp.custom_models.policy import Policy
from rayexp.envs.levels import pick_levels
from rayexp.envs.maze import Maze

LIMITS = {"tolerance": 1e-4, "max_steps": 16_000, "max_period": 1024}


def logistic(rate):
    return lambda x, _: rate * x * (1 - x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rate", "status", "period", "multiplier"),
    [
        (2.5, "fixed_point", 1, -0.5),
        (2.995, "fixed_point", 1, -0.995),
        (3.2, "cycle", 2, 0.16),
        (3.5, "cycle", 4, -0.0305),
        (3.83, "cycle", 3, 0.3299),
        (4.0, "not_converged", None, None),
        (4.5, "diverged", None, None),
    ],
)
def test_the_logistic_map(rate, status, period, multiplier, dtype):
    found = find_cycle(
        logistic(rate), torch.tensor([0.3], dtype=dtype), max_steps=8000, tolerance=1e-4
    )
    assert (found.status, found.period) == (status, period)
    if period:
        assert found.multipliers[0] == pytest.approx(multiplier, abs=2e-3)
        assert found.states.shape == (period, 1)


def test_a_slow_drift_is_no_fixed_point():
    found = find_cycle(lambda h, _: h + 1e-7, torch.zeros(1, dtype=torch.float64), max_steps=3000)
    assert found.status == "not_converged"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_slow_escape_from_an_unstable_point_is_followed_to_its_end(dtype):
    found = find_cycle(
        lambda h, _: h + 0.01 * h * (1 - h * h), torch.tensor([1, 1e-9], dtype=dtype)
    )
    assert found.states[0].tolist() == pytest.approx([1, 1], abs=1e-3)


def test_the_transient_of_a_halving_map():
    # The step from 2**-t to 2**-(t + 1) is first under 1e-5 at t = 16.
    assert find_cycle(lambda h, _: h / 2, [1.0]).transient == 16


@given(period=st.integers(2, 400))
def test_a_rotation_has_its_period_and_no_transient(period):
    cos, sin = math.cos(2 * math.pi / period), math.sin(2 * math.pi / period)
    turn = torch.tensor([[cos, sin], [-sin, cos]], dtype=torch.float64)
    unit = torch.nn.functional.normalize
    found = find_cycle(lambda h, _: unit(h @ turn), torch.tensor([1.0, 0]).double(), max_period=512)
    assert (found.status, found.period, found.transient) == ("cycle", period, 0)


@pytest.mark.parametrize(("drive", "period"), [([1, 0, 0], 3), ([1, 0, 1, 0], 2), ([1, 1], 1)])
def test_a_driven_period_is_minimal_and_in_phase(drive, period):
    inputs = torch.tensor(drive, dtype=torch.float32)[:, None]
    found = find_cycle(lambda h, x: h / 2 + x, torch.zeros(1), inputs)
    assert found.period == period
    torch.testing.assert_close(found.states / 2 + inputs[:period], found.states.roll(-1, 0))
    assert found.multipliers[0] == pytest.approx(0.5 ** len(drive))


def test_stable_steps_can_make_an_unstable_orbit():
    shear = torch.tensor([[0.5, 2], [0, 0.5]])
    inputs = torch.stack([shear, shear.T])

    def step(h, matrix):
        return (matrix @ h[..., None])[..., 0]

    assert abs(find_cycle(step, torch.zeros(2), inputs).multipliers[0]) == pytest.approx(
        4.486, 1e-3
    )
    assert find_cycle(step, torch.ones(2), inputs).status == "diverged"


def test_a_large_state_gets_its_leading_multipliers():
    rates = 0.9 ** torch.arange(1.0, 601)
    found = find_cycle(lambda h, _: rates * h + 1, torch.zeros(600))
    assert found.multipliers == pytest.approx(rates[:6].numpy(), abs=1e-4)


def starter(policy, levels, forget=False, **maze):
    return lambda: Loop(Agent(policy), Maze(**maze), levels, forget_failures=forget)


def test_an_agent_that_always_goes_up():
    policy = Policy(14, 4, hidden_size=8)
    policy.head.bias.data[0] = 100
    start = starter(policy, pick_levels("test", 200, 0), timeout=40)
    env, kinds = start().env, set()
    for trial, cycle in enumerate(closed_loop_cycles(start, **LIMITS)):
        (row, column), goal = env.position()[trial], env.goal()[trial]
        if env.observation[trial, 1]:
            expected = "fixed_point", 1, False, 0
        elif goal[1] == column and row - goal[0] == env.shortest()[trial]:
            expected = "cycle", env.shortest()[trial], True, 1
        else:
            expected = "cycle", 40, False, 1
        assert (cycle.status, cycle.period, cycle.solves, cycle.episodes) == expected
        assert cycle.action_transient == 0
        kinds.add((cycle.status, cycle.solves))
    assert len(kinds) == 3


@pytest.mark.parametrize("name", ["maze-ppo-gru", "maze-es-gru"])
def test_a_trained_agents_cycles_hold_in_a_plain_rollout(name):
    policy = rayexp.load_policy(name)
    start = starter(policy, pick_levels("test", 32, 0), policy.forgets_failures)
    loop, states, places, solved = start(), [], [], []
    for _ in range(LIMITS["max_steps"] + LIMITS["max_period"]):
        states.append(loop.state.numpy().copy())
        places.append(loop.env.position())
        solved.append(loop.step().solved)
    points = np.concatenate([states, places], 2, dtype=np.float32).swapaxes(0, 1)

    cycles = closed_loop_cycles(start, **LIMITS)
    assert sum(cycle.solves for cycle in cycles) > 10
    for cycle, path, goals in zip(cycles, points, np.transpose(solved), strict=True):
        if cycle.solves:
            gaps = np.abs(path[cycle.period :] - path[: -cycle.period]).max(1)
            assert gaps[cycle.transient] <= 1e-4 < gaps[cycle.transient - 1]
            assert gaps[-1] <= 1e-4
            assert goals[-cycle.period :].sum() == cycle.episodes
            for shorter in range(1, cycle.period):
                assert (
                    np.abs(path[-cycle.period :] - path[-cycle.period - shorter : -shorter]).max()
                    > 1e-4
                )
