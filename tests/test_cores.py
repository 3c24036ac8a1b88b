import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rayexp.custom_models.agent import Agent
from rayexp.custom_models.cores import CellCore, Core
from rayexp.custom_models.policy import Policy
from rayexp.custom_models.symmetry import Tying
from rayexp.envs.maze import Maze

CELLS = "rnn", "gru", "lstm"
CORES = *CELLS, "mamba"
TORCH_CELLS = {"rnn": torch.nn.RNNCell, "gru": torch.nn.GRUCell, "lstm": torch.nn.LSTMCell}


def close(actual, expected, tolerance=1e-5):
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_equals_torchs(name):
    core, reference = CellCore(name, 5, 7), TORCH_CELLS[name](5, 7)
    reference.load_state_dict(core.state_dict())
    state, inputs = torch.randn(3, core.state_size), torch.randn(3, 5)
    if name == "lstm":
        expected = torch.cat(reference(inputs, state.chunk(2, 1)), 1)
    else:
        expected = reference(inputs, state)
    output, new = core(state, inputs)
    close(new, expected)
    close(output, expected[:, :7])


def test_an_rnn_with_a_full_memory_bias_starts_at_the_identity():
    assert torch.equal(CellCore("rnn", 3, 8, memory_bias=1).weight_hh, torch.eye(8))


@pytest.mark.parametrize("name", CELLS)
@given(
    batch=st.integers(1, 40),
    length=st.integers(1, 20),
    features=st.integers(1, 70),
    width=st.integers(1, 70),
    readings=st.integers(1, 40),
)
def test_the_compiled_scan_equals_autograd_through_steps(
    name, batch, length, features, width, readings
):
    core, head = CellCore(name, features, width), torch.nn.Linear(width, readings)
    state = torch.randn(batch, core.state_size, requires_grad=True)
    inputs = torch.randn(batch, length, features, requires_grad=True)
    cotangents = torch.randn(batch, length, readings), torch.randn_like(state)
    results = []
    for scan in CellCore.read, Core.read:
        outputs = scan(core, state, inputs, head)
        gradients = torch.autograd.grad(
            outputs, [state, inputs, *core.parameters(), *head.parameters()], cotangents
        )
        results.append([*outputs, *gradients])
    close(*results, tolerance=1e-4)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("length", [1, 3, 29, 64, 257])
def test_step_and_scan_agree(core, length):
    policy = Policy(6, 4, core=core, hidden_size=12)
    state, observations = torch.rand(2, policy.core.state_size), torch.randn(2, length, 6)
    scanned, last = policy.scan(state, observations)
    for t in range(length):
        readings, state = policy(state, observations[:, t])
        close(readings, scanned[:, t])
    close(state, last)


@pytest.mark.parametrize("core", CORES)
def test_a_scan_can_be_cut_anywhere_and_its_gradient_reaches_the_first_state(core):
    policy = Policy(6, 4, core=core, hidden_size=12)
    first = torch.rand(2, policy.core.state_size, requires_grad=True)
    observations = torch.randn(2, 64, 6)
    whole, last = policy.scan(first, observations)
    state, pieces = first, []
    for piece in observations.split([2, 18, 44], 1):
        readings, state = policy.scan(state, piece)
        pieces.append(readings)
    close((torch.cat(pieces, 1), state), (whole, last))
    (cut,) = torch.autograd.grad(torch.cat(pieces, 1).sum(), first)
    close(cut, torch.autograd.grad(whole.sum(), first)[0])
    assert cut.abs().sum() > 0


@pytest.mark.parametrize(
    ("core", "encoder_size", "fixed_point"),
    [
        *((core, 0, False) for core in CORES),
        ("gru", 20, False),
        ("gru", 0, True),
        ("lstm", 0, True),
    ],
)
@given(width=st.integers(1, 70), trials=st.integers(1, 40))
def test_an_agent_steps_each_member_as_its_own_policy_would(
    core, encoder_size, fixed_point, width, trials
):
    settings = {"core": core, "hidden_size": width, "encoder_size": encoder_size}
    members = [Policy(14, 4, **settings, seed=seed) for seed in range(3)]
    population = torch.func.stack_module_state(members)[0]
    population = {name: weight.detach() for name, weight in population.items()}
    before = torch.rand(3, trials, members[0].core.state_size) * 2 - 1
    observations, active = torch.rand(3, trials, 14), torch.rand(3 * trials) < 0.7
    steps = [member(*rest) for member, *rest in zip(members, before, observations, strict=True)]
    readings, after = (torch.cat(column).detach() for column in zip(*steps, strict=True))

    state = before.flatten(0, 1).clone()
    agent = Agent(members[0], population, fixed_point=fixed_point)
    actual = agent.step(state, observations.flatten(0, 1).numpy(), active.numpy())
    tolerance = 1e-2 if fixed_point else 2e-5
    close(torch.from_numpy(actual)[active], readings[active], tolerance)
    close(state[active], after[active], tolerance)
    assert torch.equal(state[~active], before.flatten(0, 1)[~active])


def test_fixed_point_sums_do_not_overflow():
    policy = Policy(3, 4, core="rnn", hidden_size=512)
    policy.core.weight_hh.data.fill_(50)
    state = torch.ones(1, 512)
    Agent(policy, fixed_point=True).step(state, np.zeros((1, 3), "f"), np.ones(1, bool))
    close(state, torch.ones(1, 512))


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("encoder_size", [0, 8])
def test_tied_weights_turn_with_the_maze_and_stay_tied_in_training(core, encoder_size):
    turn = Maze().turn()
    policy = Policy(14, 4, core=core, hidden_size=16, encoder_size=encoder_size, critic=True)
    tying = Tying(policy, turn)
    policy.load_state_dict(tying.weights(tying.read(policy)))
    tying.share_gradients(policy)
    observations, start = torch.rand(2, 9, 14), policy.initial_state(2)
    policy.scan(start, observations)[0].square().sum().backward()
    torch.optim.Adam(policy.parameters(), 0.01).step()

    readings, turned = (
        policy.scan(start, seen)[0] - policy.head.bias
        for seen in (observations, observations[..., turn.observation])
    )
    close(turned, readings[..., [*turn.actions, 4]])
    assert not torch.allclose(turned, readings)
