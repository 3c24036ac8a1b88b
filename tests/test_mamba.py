"""Our block against mamba-ssm's own code, which `scripts/setup --dev` installs."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rayexp.custom_models.mamba import MambaBlock


@pytest.fixture
def blocks():
    spec = find_spec("mamba_ssm")
    assert spec, "mamba-ssm is missing: run scripts/setup --dev"
    # Its package imports GPU kernels. Leave those out, and use its pure-torch scan.
    without_gpu = {
        "mamba_ssm": module_from_spec(spec),
        "selective_scan_cuda": SimpleNamespace(),
        "mamba_ssm.ops.triton.layer_norm": SimpleNamespace(_layer_norm_fwd=None),
        "mamba_ssm.ops.triton.selective_state_update": None,
    }
    with patch.dict(sys.modules, without_gpu):
        simple = import_module("mamba_ssm.modules.mamba_simple")
        scans = import_module("mamba_ssm.ops.selective_scan_interface")
    simple.selective_scan_fn = scans.selective_scan_ref
    torch.manual_seed(0)
    ours, theirs = MambaBlock(24), simple.Mamba(24, use_fast_path=False)
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, scans.selective_scan_ref


def test_outputs_and_gradients_equal_its_forward(blocks):
    ours, theirs, _ = blocks
    inputs = torch.randn(3, 37, 24)
    actual, expected = ours.fast_scan(torch.zeros(3, ours.state_size), inputs)[0], theirs(inputs)
    assert_close(actual, expected)
    actual.square().sum().backward()
    expected.square().sum().backward()
    for name, weight in ours.named_parameters():
        assert_close(weight.grad, theirs.get_parameter(name).grad, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_steps_from_any_state_equal_its_steps(blocks):
    ours, theirs, _ = blocks
    convolution, ssm = torch.randn(3, 48, 4), torch.randn(3, 48, 16)

    def flat():
        return torch.cat([convolution[..., 1:].mT.flatten(1), ssm.flatten(1)], 1)

    state = flat()
    for inputs in torch.randn(10, 3, 24):
        output, state = ours(state, inputs)
        assert_close(output, theirs.step(inputs[:, None], convolution, ssm)[0][:, 0])
        assert_close(state, flat())


def test_a_fused_scan_with_its_signature_stands_in_only_from_a_zero_state(blocks):
    ours, calls = blocks[0].double(), []

    def fused(*arguments, **options):
        calls.append(1)
        readings, last = blocks[2](*(argument.float() for argument in arguments), **options)
        return readings.double(), last.double()

    inputs = torch.randn(3, 9, 24).double()
    with patch("rayexp.custom_models.mamba.fused_scan", lambda device: fused):
        for state in torch.zeros(3, ours.state_size), torch.rand(3, ours.state_size):
            results = (scan(state.double(), inputs) for scan in (ours.fast_scan, ours.scan))
            assert_close(*results, atol=1e-5, rtol=1e-5)
            assert len(calls) == 1


@given(
    batch=st.integers(1, 20),
    length=st.integers(1, 100),
    width=st.integers(1, 70),
    d_state=st.sampled_from([16, 5]),
    scale=st.sampled_from([1, 30]),
)
def test_the_compiled_scan_equals_autograd_through_steps(batch, length, width, d_state, scale):
    torch.manual_seed(0)
    block = MambaBlock(width, d_state)
    state = torch.randn(batch, block.state_size, requires_grad=True)
    inputs = (scale * torch.randn(batch, length, width)).requires_grad_()
    cotangents = torch.randn_like(inputs), torch.randn_like(state)
    results = []
    for scan in block.fast_scan, block.scan:
        outputs = scan(state, inputs)
        gradients = torch.autograd.grad(outputs, [state, inputs, *block.parameters()], cotangents)
        results.append([*outputs, *gradients])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)
