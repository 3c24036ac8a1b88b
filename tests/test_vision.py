from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rayexp.custom_models.agent import Agent
from rayexp.custom_models.policy import Policy
from rayexp.custom_models.vision import FRAME_SIZE, FrameEncoder, Sight


def pictures(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*shape, FRAME_SIZE + 2), dtype=np.uint8)


@settings(max_examples=6)
@given(st.integers(1, 140), st.integers(2, 70))
def test_the_compiled_encoder_equals_torchs_with_its_gradients(count, size):
    torch.manual_seed(count)
    encoder, frames = FrameEncoder("small", size), torch.from_numpy(pictures(count))
    found, direction = [], torch.randn(count, size + 2)
    for module in encoder, deepcopy(encoder).double():
        features = module(frames)
        gradients = torch.autograd.grad((features * direction).sum(), module.parameters())
        found.append([features.float(), *(gradient.float() for gradient in gradients)])
    for ours, torchs in zip(*found, strict=True):
        # Rounding can flip a ReLU that is at zero, which moves a few entries of a gradient.
        assert (ours - torchs).norm() <= 2e-3 * torchs.norm()


def test_a_frames_features_do_not_depend_on_its_batch():
    sight, frames = Sight(FrameEncoder("small", 24)), pictures(37)
    assert np.array_equal(sight(frames), np.concatenate([sight(row[None]) for row in frames]))


def test_impala_has_the_published_size():
    # Procgen's baseline has 626,256 weights, with heads for 15 actions and a value.
    weights = sum(weight.numel() for weight in FrameEncoder("impala", 256).parameters())
    assert weights + 257 * 16 == 626_256


@pytest.mark.parametrize(
    ("vision", "core"), [("small", "gru"), ("small", "mamba"), ("impala", "rnn")]
)
def test_each_member_of_a_population_steps_as_its_own_policy(vision, core):
    sizes = {"core": core, "hidden_size": 8, "encoder_size": 12, "vision": vision}
    members = [Policy(FRAME_SIZE + 2, 15, seed=seed, **sizes) for seed in range(2)]
    weights = {
        k: torch.stack([m.state_dict()[k] for m in members]) for k in members[0].state_dict()
    }
    agent, state, frames = Agent(members[0], weights), members[0].initial_state(6), pictures(6, 4)
    frames[..., FRAME_SIZE:] %= 2
    active = np.array([True, True, False, True, True, True])
    readings = np.stack([agent.step(state, frames[:, t].copy(), active) for t in range(4)], 1)
    for row in np.flatnonzero(active):
        policy = members[row // 3]
        expected, _ = policy.scan(policy.initial_state(1), torch.from_numpy(frames[[row]]))
        np.testing.assert_allclose(readings[row], expected[0].detach(), atol=2e-5)
    assert not state[2].any()
