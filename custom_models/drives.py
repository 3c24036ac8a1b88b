"""A policy in open loop: recorded observations repeat, whatever it chooses."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from rayexp.custom_models.cores import CellCore
from rayexp.custom_models.kernels import matmul
from rayexp.custom_models.kernels.drive import drive_kernel, rounded
from rayexp.custom_models.kernels.precise import MOST_VALUES, precise_kernel
from rayexp.custom_models.loop import Actions, Floats, Integers
from rayexp.custom_models.mamba import MambaCore
from rayexp.custom_models.mamba_drives import MambaDrives
from rayexp.custom_models.policy import Policy


@dataclass(frozen=True)
class Drive:
    """One period: `observations[t]` goes in, and `actions[t]` is what the agent then chose.

    A continuous action is the same if it is within `tolerance`. If it is `forgetful`, memory is
    cleared at the period's end.
    """

    observations: Floats
    actions: Actions
    tolerance: float = 0.0
    forgetful: bool = False

    def __len__(self) -> int:
        return len(self.actions)


class Trip(NamedTuple):
    """For each row, after one period.

    `kept` is the share of each state value that survives it by the direct path, through the gates.
    `margin` is the least lead of the recorded action's logit, and `wrong` counts steps with none.
    A continuous action's lead is what is left of its tolerance.
    """

    state: Tensor
    kept: Tensor
    centroid: Tensor
    margin: Tensor
    wrong: Tensor


class Driver:
    """Takes states round any of `drives`. Each distinct observation is encoded once.

    With one drive, `near` may be a state that most rows will approach. A compiled cell then works
    on their differences from its orbit, in 16 bits: see `drive_kernel`.
    """

    def __init__(self, policy: Policy, drives: Sequence[Drive], near: Tensor | None = None) -> None:
        if near is not None and len(drives) != 1:
            raise ValueError("near needs a single drive.")
        self.policy = policy = deepcopy(policy).requires_grad_(False)
        self._drives = drives
        self.periods = np.array([len(drive) for drive in drives])
        self._first = np.cumsum(self.periods) - self.periods
        actions = np.concatenate([drive.actions for drive in drives], dtype=np.float32)
        self._actions = actions.reshape(len(actions), -1)
        self._tolerance = drives[0].tolerance if actions.ndim > 1 else 0.0
        seen = np.concatenate([drive.observations for drive in drives])
        keys = seen.view(np.dtype((np.void, seen[0].nbytes))).ravel()
        _, distinct, self._frames = np.unique(keys, return_index=True, return_inverse=True)
        self._inputs = policy.encoder(torch.from_numpy(seen[distinct]).to(policy.head.weight))
        self._kernel: Callable[..., None] | None = None
        self.anchor: Tensor | None = None
        self._most_rows: float = np.inf
        if isinstance(core := policy.core, CellCore) and core.compiles:
            self.anchor = None if near is None else near.float()
            self._kernel = drive_kernel(core.name, near is not None)
            self._weights = self._kernel_weights(core)
        elif isinstance(core, CellCore) and self._inputs.is_cpu:
            self._kernel, self._weights = precise_kernel(core.name), self._precise_weights(core)
            self._most_rows = MOST_VALUES // core.weight_hh.numel()

    @cached_property
    def precise(self) -> "Driver":
        """The same in double precision."""
        return Driver(deepcopy(self.policy).double(), self._drives)

    @property
    def rough(self) -> bool:
        """Whether it takes 16-bit products."""
        return self.anchor is not None

    @property
    def exact(self) -> "Driver":
        """The same with no 16-bit products."""
        return Driver(self.policy, self._drives) if self.rough else self

    def trip(self, state: Tensor, drive: Integers, periods: int = 1) -> Trip:
        """Take each row of `state` round its `drive`, `periods` times, and measure the last."""
        state = state.to(self._inputs)
        order = np.argsort(-self.periods[drive], kind="stable")
        in_order = bool((np.diff(order) == 1).all())
        first, period = self._first[drive[order]], self.periods[drive[order]]
        trip = Trip(
            state=state.clone() if in_order else state[order],
            kept=torch.ones_like(state),
            centroid=torch.zeros_like(state),
            margin=state.new_full([len(state)], torch.inf),
            wrong=state.new_zeros(len(state), dtype=torch.int64),
        )
        if self._kernel and len(state) <= self._most_rows:
            moved, *measures = (tensor.numpy() for tensor in trip)
            steps = first, period, periods, self._frames, self._actions, self._tolerance
            self._kernel(moved, *steps, *self._weights, *measures)
        else:
            self._torch_trips(trip, first, period, periods)
        if self._drives[0].forgetful:
            trip.state.copy_(self.policy.initial_state(1))
            trip.kept.zero_()
        trip.centroid.div_(torch.from_numpy(period).to(state)[:, None])
        return trip if in_order else Trip(*(tensor[np.argsort(order)] for tensor in trip))

    def inputs(self, drive: int) -> Tensor:
        """What the core reads, `[period, features]`."""
        return self._inputs[self._frames[self._first[drive] :][: self.periods[drive]]]

    def unroll(self, state: Tensor, drive: int) -> Tensor:
        """From one `state`, the `[period, size]` states that receive each input."""
        states = [state[None].to(self._inputs)]
        for inputs in self.inputs(drive)[:-1]:
            states.append(self.policy.core(states[-1], inputs[None])[1])
        return torch.cat(states)

    def _torch_trips(self, trip: Trip, first: Integers, period: Integers, periods: int) -> None:
        """The rows are in falling order of `period`."""
        core, mamba, longest = self.policy.core, self._mamba, int(period.max(initial=0))
        for lap in range(periods):
            for measure, start in zip(trip[1:], (1, 0, torch.inf, 0), strict=True):
                measure.fill_(start)
            stepped = longest
            if mamba:
                stepped = 0 if mamba.in_step(trip.state, first) else min(mamba.buffered, longest)
            for t in range(stepped):
                rows = slice(count := np.count_nonzero(period > t))
                state, inputs = trip.state[rows], self._inputs[self._frames[first[rows] + t]]
                if lap < periods - 1:
                    trip.state[rows] = core(state, inputs)[1]
                    continue
                trip.kept[rows] *= core.kept(state, inputs)
                output, trip.state[rows] = core(state, inputs)
                trip.centroid[rows] += trip.state[rows]
                self._judge(trip, np.arange(count), first[rows] + t, output)
            if mamba and stepped < longest:
                rows = slice(np.count_nonzero(period > stepped))
                moved = trip.state[rows], trip.kept[rows], trip.centroid[rows]
                for steps in mamba.finish(*moved, first[rows], period[rows], stepped):
                    self._judge(trip, *steps)

    def _judge(self, trip: Trip, rows: Integers, places: Integers, outputs: Tensor) -> None:
        """Note the lead of the recorded action at each of `places` in the drives."""
        logits = self.policy.head(outputs)[:, : self.policy.action_count]
        row, action = (torch.from_numpy(v).to(logits.device) for v in (rows, self._actions[places]))
        if self._tolerance:
            lead = self._tolerance - (logits.clamp(-1, 1) - action).abs().amax(1)
        else:
            action = action.long()
            lead = logits.gather(1, action)[:, 0] - logits.scatter(1, action, -torch.inf).amax(1)
        trip.margin.scatter_reduce_(0, row, lead, "amin")
        trip.wrong.index_add_(0, row, (~(lead > 0)).long())

    @cached_property
    def _mamba(self) -> MambaDrives | None:
        if isinstance(core := self.policy.core, MambaCore) and self._inputs.is_cpu:
            return MambaDrives(core, self._inputs[self._frames], self.periods)
        return None

    def _precise_weights(self, core: CellCore) -> tuple[Any, ...]:
        head = (part[: self.policy.action_count] for part in self.policy.head.parameters())
        projected = linear(self._inputs, core.weight_ih, core.bias_ih)
        return tuple(part.numpy() for part in (projected, core.weight_hh, core.bias_hh, *head))

    def _kernel_weights(self, core: CellCore) -> tuple[Any, ...]:
        def table(rows: Tensor) -> Floats:
            return matmul.pad(pad(rows.float(), (0, matmul.PANEL)))

        weight, bias, unit = core.weight_hh.data, core.bias_hh.data, 1.0
        anchors = anchored = torch.zeros(1, 1)
        if self.anchor is not None:
            anchors = self.unroll(self.anchor, 0)[:, : core.output_size]
            anchored = linear(anchors.double(), weight.double(), bias.double())
            (weight, unit), bias = rounded(weight), torch.zeros_like(bias)
        head, choices = self.policy.head, self.policy.action_count
        return (
            table(linear(self._inputs, core.weight_ih, core.bias_ih)),
            *(matmul.pack(weight), matmul.pad(bias), unit),
            *(anchors.contiguous().numpy(), table(anchored)),
            *(part[:choices].contiguous().numpy() for part in (head.weight, head.bias)),
        )
