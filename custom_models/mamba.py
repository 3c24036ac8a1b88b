"""Mamba (Gu and Dao, 2023): a selective state-space block that can start from any state."""

import math
from collections.abc import Callable
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from rayexp.custom_models.cores import Core
from rayexp.custom_models.kernels.mamba_scan import compiled_mix
from rayexp.custom_models.kernels.mamba_step import D_STATE, NORM_EPSILON

Scan = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@cache
def fused_scan(device: str) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """mamba-ssm's selective scan, if it is installed and can run on this kind of device."""
    try:
        if device == "cuda":
            from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

            return selective_scan_fn
    except ImportError:
        pass
    return None


class MambaBlock(Core):
    """The block of `mamba_ssm.Mamba`, whose `state_dict` it loads.

    The flat state is the convolution's last `d_conv - 1` inputs, oldest first, followed by the
    `[expand * d_model, d_state]` state of the state-space model.
    """

    linear = True

    def __init__(self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: int = 2) -> None:
        super().__init__()
        inner, rank = expand * d_model, math.ceil(d_model / 16)
        self.output_size = d_model
        self.state_size = inner * (d_conv - 1 + d_state)
        self.memory = slice(inner * (d_conv - 1), self.state_size)
        self._selection_sizes = [rank, d_state, d_state]

        self.in_proj = nn.Linear(d_model, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, d_conv, groups=inner)
        self.x_proj = nn.Linear(inner, rank + 2 * d_state, bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.out_proj = nn.Linear(inner, d_model, bias=False)
        self.A_log = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        # Time steps start log-uniform in [0.001, 0.1]; the bias is their inverse softplus.
        self.dt_proj.bias.data = (10 ** torch.empty(inner).uniform_(-3, -1)).expm1().log()

    def forward(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self.scan(state, inputs.unsqueeze(1))
        return outputs.squeeze(1), state

    def kept(self, state: Tensor, inputs: Tensor) -> Tensor:
        dt = self.select(state, inputs.unsqueeze(1))[3][:, 0]
        return pad((dt[..., None] * -self.A_log.exp()).exp().flatten(1), (self.memory.start, 0))

    def select(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, ...]:
        """Everything that depends on the inputs alone, with those that the state buffers."""
        length = inputs.shape[1]
        x, gate = self.in_proj(inputs).chunk(2, -1)
        history = torch.cat([self._recent(state), x], 1)
        taps = enumerate(self.conv1d.weight[:, 0].unbind(1))
        x = silu(
            sum(
                (history[:, i : i + length] * tap for i, tap in taps),
                cast(Tensor, self.conv1d.bias),
            )
        )
        dt, write, read = self.x_proj(x).split(self._selection_sizes, -1)
        return history[:, length:], x, gate, softplus(self.dt_proj(dt)), write, read

    def scan(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        recent, x, gate, dt, write, read = self.select(state, inputs)
        ssm, rates, readings = self._ssm(state), -self.A_log.exp(), []
        for dt_t, x_t, write_t, read_t in zip(
            *(v.unbind(1) for v in (dt, dt * x, write, read)), strict=True
        ):
            ssm = torch.addcmul(
                (dt_t[..., None] * rates).exp() * ssm, x_t[..., None], write_t[:, None]
            )
            readings.append((ssm @ read_t[..., None]).squeeze(-1))

        return self.gated(torch.stack(readings, 1), x, gate), _flat(recent, ssm)

    def fast_scan(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`scan` for training: differentiable once, and on CUDA not through its last state."""
        if self.compiles:
            recent, ssm = self._recent(state), self._ssm(state)
            outputs, recent, ssm = compiled_mix(self, recent, ssm, inputs)
            return outputs, _flat(recent, ssm)
        fused = fused_scan(inputs.device.type)
        # mamba-ssm's scan starts only from zero.
        if not fused or state.requires_grad or self._ssm(state).any():
            return self.scan(state, inputs)
        recent, x, gate, dt, write, read = self.select(state, inputs)
        arguments = x.mT, dt.mT, -self.A_log.exp(), write.mT, read.mT
        readings, ssm = fused(*arguments, return_last_state=True)
        return self.gated(readings.mT, x, gate), _flat(recent, ssm).detach()

    def _recent(self, state: Tensor) -> Tensor:
        return state[:, : self.memory.start].unflatten(1, (-1, len(self.D)))

    def _ssm(self, state: Tensor) -> Tensor:
        return state[:, self.memory].unflatten(1, self.A_log.shape)

    def gated(self, readings: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return self.out_proj((readings + self.D * x) * silu(gate))


def _flat(recent: Tensor, ssm: Tensor) -> Tensor:
    return torch.cat([recent.flatten(1), ssm.flatten(1)], 1)


class MambaCore(Core):
    """One residual Mamba layer on a linear embedding, with RMS norms before and after."""

    linear = True

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(input_size, width)
        self.norm, self.norm_f = (nn.RMSNorm(width, NORM_EPSILON) for _ in range(2))
        self.mixer = MambaBlock(width, D_STATE)
        self.output_size = width
        self.state_size, self.memory = self.mixer.state_size, self.mixer.memory

    forward = MambaBlock.forward

    def kept(self, state: Tensor, inputs: Tensor) -> Tensor:
        return self.mixer.kept(state, self.norm(self.embedding(inputs)))

    def scan(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self._around(self.mixer.scan, state, inputs)

    def read(self, state: Tensor, inputs: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor]:
        outputs, state = self._around(self.mixer.fast_scan, state, inputs)
        return head(outputs), state

    def _around(self, mix: Scan, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.embedding(inputs)
        mixed, state = mix(state, self.norm(embedded))
        return self.norm_f(embedded + mixed), state
