"""Open-loop driving, its acceleration, the probe and the harvest."""

import numpy as np
import pytest
import torch

import rayexp
from rayexp.analysis.driven import floquet_multipliers
from rayexp.analysis.harvest import on_orbits
from rayexp.analysis.probe import audit, probe
from rayexp.analysis.recovery import NEVER, Pace, kick
from rayexp.analysis.settling import settle
from rayexp.analysis.spectra import multipliers, step_spectra
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.drives import Drive, Driver
from rayexp.custom_models.policy import Policy
from rayexp.envs.levels import pick_levels
from rayexp.studies.subject import Subject
from rayexp.study_config import AnalyzeConfig

CLOSING = {"tolerance": 1e-5, "max_steps": 10_000}
CORES = ["rnn", "gru", "lstm", "mamba"]


def random_drives(*periods):
    random = np.random.default_rng(0)
    return [
        Drive(random.integers(2, size=(period, 3)).astype("f"), random.integers(4, size=period))
        for period in periods
    ]


def gaussian(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def one_unit(gain, keep, offset=0.0, near=None):
    """h <- keep h + (1 - keep) tanh(gain h + offset), with action 0 where h > 0."""
    policy = Policy(1, 2, hidden_size=1).requires_grad_(False)
    for weight in policy.parameters():
        weight.zero_()
    policy.core.weight_hh[2] = gain
    policy.core.bias_ih[:] = torch.tensor([30, np.log(keep / (1 - keep)), offset])
    policy.head.weight[0] = 1
    return Driver(policy, [Drive(np.zeros((1, 1), "f"), np.zeros(1, int))], near)


@pytest.mark.parametrize("core", CORES)
def test_a_trip_is_the_policys_own_steps(core):
    policy = Policy(3, 4, core=core, hidden_size=21, encoder_size=5, critic=True)
    drives, which = random_drives(3, 1, 7), np.arange(37) % 3
    driver, start = Driver(policy, drives), gaussian(37, policy.core.state_size)
    trip, precise = driver.trip(start, which, 2), driver.precise.trip(start, which, 2)
    for single, double in zip(trip, precise, strict=True):
        assert torch.allclose(single.double(), double.double(), atol=1e-5)
    for row in 0, 1, 35:
        drive, state, states, leads = drives[which[row]], start[row : row + 1], [], []
        for seen, action in 2 * list(zip(drive.observations, drive.actions, strict=True)):
            readings, state = policy(state, torch.from_numpy(seen)[None])
            logits = readings[0, :4].detach().numpy()
            states.append(state[0].detach())
            leads.append(logits[action] - np.delete(logits, action).max())
        last = slice(len(drive), None)
        assert torch.allclose(trip.state[row], states[-1], atol=1e-5)
        assert torch.allclose(trip.centroid[row], torch.stack(states[last]).mean(0), atol=1e-5)
        assert trip.margin[row] == pytest.approx(min(leads[last]), abs=1e-5)
        assert trip.wrong[row] == sum(lead <= 0 for lead in leads[last])


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_the_double_precision_kernel_equals_torch(core, monkeypatch):
    policy, drives = Policy(3, 4, core=core, hidden_size=21).double(), random_drives(3, 1, 7)
    start, which = gaussian(5, policy.core.state_size), np.arange(5) % 3
    compiled = Driver(policy, drives).trip(start, which, 2)
    monkeypatch.setattr("rayexp.custom_models.drives.MOST_VALUES", 0)
    plain = Driver(policy, drives).trip(start, which, 2)
    torch.testing.assert_close(compiled, plain, atol=1e-13, rtol=1e-11)


@pytest.mark.parametrize("core", ["gru", "mamba"])
def test_a_continuous_actions_margin_is_what_is_left_of_its_tolerance(core):
    policy = Policy(3, 2, core=core, hidden_size=9, continuous=True).requires_grad_(False)
    policy.head.bias[0], seen = 5, gaussian(6, 3)
    actions = policy.scan(policy.initial_state(1), seen[None])[0][0].clamp(-1, 1).numpy()
    actions[[2, 4], 1] += 0.03, -0.25
    single = Driver(policy, [Drive(seen.numpy(), actions, tolerance=0.1)])
    for driver in single, single.precise:
        trip = driver.trip(policy.initial_state(1), np.zeros(1, int))
        assert (trip.margin.item(), trip.wrong.item()) == pytest.approx((-0.15, 1), abs=1e-5)


def test_mambas_trip_keeps_what_its_steps_keep_from_any_buffer():
    policy = Policy(3, 4, core="mamba", hidden_size=6).double().requires_grad_(False)
    driver, which = Driver(policy, random_drives(1400, 2, 5)), np.arange(7) % 3
    start = gaussian(7, policy.core.state_size).double()
    for _ in range(2):
        trip = driver.trip(start, which)
        for row in 5, 6:
            state, kept = start[row : row + 1], 1
            for inputs in driver.inputs(which[row])[:, None]:
                kept = kept * policy.core.kept(state, inputs)
                state = policy.core(state, inputs)[1]
            torch.testing.assert_close(trip.state[row], state[0], atol=1e-12, rtol=1e-12)
            torch.testing.assert_close(trip.kept[row], kept[0], atol=1e-12, rtol=1e-12)
        start = driver.trip(trip.state, which).state


@pytest.mark.parametrize(("core", "width"), [("gru", 37), ("lstm", 64)])
def test_the_error_of_16_bit_products_shrinks_with_the_distance(core, width):
    policy = Policy(3, 4, core=core, hidden_size=width).requires_grad_(False)
    policy.core.weight_hh[:3] = 0.1  # with the row of ones below, the largest possible sum
    near, which = gaussian(policy.core.state_size).tanh(), np.zeros(40, int)
    driver, offsets = Driver(policy, random_drives(5), near), gaussian(40, len(near))
    offsets[0] = 1
    for distance in 10, 1, 0.01, 0:
        states = near + distance * offsets
        error = driver.trip(states, which).state - driver.precise.trip(states, which).state
        assert error.abs().max() < 1e-3 * distance + 1e-6


@pytest.mark.parametrize("core", CORES)
def test_settling_ends_where_plain_iteration_does(core):
    bias = 3.0 * (core in ("gru", "lstm"))
    policy = Policy(3, 4, core=core, hidden_size=8, memory_bias=bias)
    driver, which = Driver(policy, random_drives(5, 2)), np.arange(6) % 2
    start = gaussian(6, policy.core.state_size)
    settled = settle(driver, start, which, tolerance=1e-9, max_steps=10_000)
    assert settled.error.max() < 1e-9
    if core == "mamba":
        # Its slowest values need a million steps, so check that the one orbit is found at once.
        assert torch.allclose(driver.precise.trip(settled.state, which, 9).state, settled.state)
        assert settled.steps.max() <= 60
    else:
        plain = driver.trip(start, which, 3000).state
        assert torch.allclose(settled.state.float(), plain, atol=1e-4)


@pytest.mark.parametrize("near", [None, torch.tensor([0.973])])
def test_a_slow_bistable_unit_has_a_valid_and_a_ghost_orbit(near):
    driver, states = one_unit(gain=2, keep=0.999, offset=0.2, near=near), gaussian(400, 1)
    found = probe(driver, states, **CLOSING)
    # The roots of h = tanh(2h + 0.2); the middle one repels, and divides the basins.
    low, divide, high = -0.930060, -0.202844, 0.973016
    ends = found.orbits.state[found.orbit, 0].numpy()
    assert ends == pytest.approx(np.where(states[:, 0] > divide, high, low), abs=1e-3)
    assert (found.wrong == (ends < 0)).all()
    assert len(found.orbits.state) == 2
    assert found.steps.mean() < 300  # plain iteration takes over 5,000
    assert all(audit(driver, states[:16], found, 20_000, **CLOSING))


def test_states_that_close_anywhere_are_still_one_orbit():
    found = probe(one_unit(gain=0, keep=1 - 1e-6, offset=0.5), gaussian(50, 1), **CLOSING)
    assert found.orbits.state.tolist() == [[pytest.approx(np.tanh(0.5), abs=1e-3)]]


def test_a_state_that_only_rounding_holds_still_is_not_closed():
    policy = Policy(3, 4, core="lstm", hidden_size=1).requires_grad_(False)
    for weight in policy.parameters():
        weight.zero_()
    policy.core.bias_ih[:] = torch.tensor([40, 40, 1e-4, 0])  # the cell gains 1e-4 a step, forever
    driver, state, which = (
        Driver(policy, random_drives(1)),
        torch.tensor([[0.5, 1e5]]),
        np.zeros(1, int),
    )
    assert driver.trip(state, which).state[0, 1] == state[0, 1]
    assert settle(driver, state, which, tolerance=1e-5, max_steps=50).error > 1e-5


def test_an_orbit_of_twice_the_drives_period_is_not_closed():
    found = probe(one_unit(gain=-3, keep=0.01), gaussian(20, 1), tolerance=1e-5, max_steps=1000)
    assert (found.orbit == -1).all()
    assert found.error.min() > 1


def test_mambas_multipliers_are_those_of_its_jacobian():
    core = Policy(3, 4, core="mamba", hidden_size=4).core.double()
    inputs, states = gaussian(5, 3).double(), [gaussian(1, core.state_size).double()]
    with torch.no_grad():
        for seen in inputs[:-1]:
            states.append(core(states[-1], seen[None])[1])
        exact = multipliers(core, torch.cat(states), inputs)
    dense = floquet_multipliers(lambda h, x: core(h, x)[1], torch.cat(states), inputs)
    assert np.abs(exact) == pytest.approx(np.abs(dense), abs=1e-6)


def test_a_large_cells_step_spectrum_needs_no_jacobian():
    core = Policy(3, 4, core="lstm", hidden_size=260).core.requires_grad_(False)
    state, seen = gaussian(1, 520), gaussian(1, 3)
    jacobian = torch.func.jacrev(lambda h: core(h, seen[0])[1])(state[0])
    (found,) = step_spectra(core, state, seen)
    assert len(found) == 6
    assert found[0] == pytest.approx(np.linalg.eigvals(jacobian).real.max() - 1, abs=1e-3)


@pytest.fixture(scope="module")
def trained():
    policy = rayexp.load_policy("maze-ppo-gru")
    subject, agent = Subject(policy, AnalyzeConfig()), Agent(policy)
    levels = pick_levels("validation", 24, 1)
    return subject, agent, levels, subject.orbits(agent, levels)


def test_harvested_cycles_close_in_torchs_own_gru_and_the_real_maze(trained):
    subject, _, levels, found = trained
    orbits, policy = [orbit for orbit in found if orbit], subject.policy
    assert len(orbits) >= 0.8 * len(levels)
    cell = torch.nn.GRUCell(14, 128).double().requires_grad_(False)
    cell.load_state_dict(policy.core.state_dict())
    for orbit in orbits:
        maze, state = rayexp.Maze(), torch.from_numpy(orbit.state).double()[None]
        maze.start(np.array([orbit.level]))
        assert maze.position().tolist() == [orbit.path[0].tolist()]
        maze.restore(orbit.context[None])
        for action, place in zip(orbit.drive.actions, orbit.path[1:], strict=True):
            state = cell(torch.from_numpy(maze.observation).double(), state)
            assert policy.head(state.float())[0, :4].argmax() == action
            maze.step(np.array([action]), np.ones(1, bool))
            assert (maze.last_position() == place).all()
        assert (maze.snapshot() == orbit.context).all()
        assert (orbit.path[-1] == maze.goal()).all()
        assert np.linalg.norm(state[0].numpy() - orbit.state) < 1.1e-5


def test_acceleration_finds_the_cycles_that_plain_play_does(trained):
    subject, agent, levels, found = trained
    loop = subject.starter(agent)(levels)
    loop.run(20_000)
    pairs = zip(found, subject.orbits(agent, levels, loop), strict=True)
    assert np.mean([orbit.same_as(plain) for orbit, plain in pairs if orbit]) > 0.85


def test_an_agent_on_its_cycle_is_on_time_and_one_that_is_stuck_never_is(trained):
    subject, agent, _, found = trained
    orbits = [orbit for orbit in found if orbit and len(orbit.drive) > 2][:6]
    stuck = Agent(Policy(14, 4))
    for player, expected in (agent, 0), (stuck, NEVER):
        pace = Pace(on_orbits(subject.starter(player), orbits), orbits)
        for _ in range(400):
            pace.step()
        assert (pace.convergence == expected).all()
        if player is agent:
            assert pace.first_goal.tolist() == [orbit.episode_lengths[0] for orbit in orbits]


def test_kicks_are_of_the_size_asked_and_leave_the_other_state_alone(trained):
    subject, agent, _, found = trained
    orbits, start = [orbit for orbit in found if orbit][:4], subject.starter(agent)
    options = {"random": np.random.default_rng(0), "kicks": 8, "size": 0.01, "steps": 100}
    hidden, moved = (kick(start, orbits, kind, **options) for kind in ("hidden", "environment"))
    assert hidden.distance[:, 0].mean() == pytest.approx(0.01 * 128**0.5, rel=0.05)
    assert np.median(hidden.distance[:, -1] / hidden.distance[:, 0]) < 1
    assert np.median(hidden.path_time) == 0
    assert moved.distance[:, 0].max() < 1e-4 < np.median(moved.distance[:, 5])


def test_a_displaced_agent_is_on_another_free_cell():
    maze, active = rayexp.Maze(size=5), np.arange(200) > 0
    maze.start(np.arange(200))
    before = maze.position()
    maze.displace(active, np.random.default_rng(0))
    after = maze.position()
    assert ((after != before).any(1) == active).all()
    assert (after != maze.goal()).any(1).all()
    assert not maze.walls()[np.arange(200), *after.T].any()
