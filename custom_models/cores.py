"""The interface of a recurrent core, and the RNN, GRU and LSTM behind it."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rayexp.custom_models.cells import CELLS, Gates
from rayexp.custom_models.kernels.scan import compiled_scan


class Core(nn.Module):
    """A recurrent map on a flat `[batch, state_size]` state.

    Calling a core takes one step: `core(state, inputs) -> (output, state)`.
    `memory` is the part of the state that stores the past, as opposed to buffering inputs.
    """

    state_size: int
    output_size: int
    memory: slice
    vectorises = True  # whether `vmap` can step many sets of weights at once
    linear = False  # whether fixed inputs make each state value a linear function of its past

    @property
    def memory_size(self) -> int:
        return len(range(self.state_size)[self.memory])

    @property
    def compiles(self) -> bool:
        """Whether the compiled kernels apply."""
        return all(w.is_cpu and w.dtype == torch.float32 for w in self.parameters())

    def initial(self, batch: int) -> Tensor:
        return next(self.parameters()).new_zeros(batch, self.state_size)

    def kept(self, state: Tensor, inputs: Tensor) -> Tensor:
        """The share of each state value that a step carries over directly, through a gate."""
        return torch.zeros_like(state)

    def scan(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Step through `[batch, time, features]`; give every output and the last state."""
        outputs = []
        for step_inputs in inputs.unbind(1):
            output, state = self(state, step_inputs)
            outputs.append(output)
        return torch.stack(outputs, 1), state

    def read(self, state: Tensor, inputs: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor]:
        """`scan` with `head` applied to the outputs, which a core may fuse. Training calls this."""
        outputs, state = self.scan(state, inputs)
        return head(outputs), state


class CellCore(Core):
    """An RNN, GRU or LSTM, with the parameter names and default weights of torch's cells.

    An LSTM's state is `h` followed by `c`. `memory_bias` is added to the bias of the gate that
    keeps the old state, which lengthens the memory of an untrained network. An RNN has no gate, so
    its recurrent matrix starts that share of the way to the identity.
    """

    def __init__(self, name: str, input_size: int, width: int, memory_bias: float = 0.0) -> None:
        super().__init__()
        cell = CELLS[name]
        self.name = name
        self.output_size = width
        self.state_size = cell.vectors * width
        self.memory = slice(0, self.state_size)

        def parameter(*shape: int) -> nn.Parameter:
            bound = width**-0.5
            return nn.Parameter(torch.empty(cell.gates * width, *shape).uniform_(-bound, bound))

        self.weight_ih, self.weight_hh = parameter(input_size), parameter(width)
        self.bias_ih, self.bias_hh = parameter(), parameter()
        if cell.keep_gate is not None:
            self.bias_hh.data.view(cell.gates, width)[cell.keep_gate] += memory_bias
        else:
            self.weight_hh.data.lerp_(torch.eye(width), memory_bias)

    def forward(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        cell = CELLS[self.name]
        h, c = cell.forward(*self._operands(state, inputs))
        return h, torch.cat([h, c], -1) if cell.vectors == 2 else h

    def kept(self, state: Tensor, inputs: Tensor) -> Tensor:
        cell, (x, r, h, c) = CELLS[self.name], self._operands(state, inputs)
        ones, zeros = torch.ones_like(h), torch.zeros_like(h)
        if cell.vectors == 1:
            return cell.backward(x, r, h, c, ones, zeros)[2]
        return torch.cat(cell.backward(x, r, h, c, zeros, ones)[2:], -1)

    def _operands(self, state: Tensor, inputs: Tensor) -> tuple[Gates, Gates, Tensor, Tensor]:
        gates = CELLS[self.name].gates
        h, c = state[..., : self.output_size], state[..., -self.output_size :]
        x = linear(inputs, self.weight_ih, self.bias_ih).chunk(gates, -1)
        return x, linear(h, self.weight_hh, self.bias_hh).chunk(gates, -1), h, c

    def read(self, state: Tensor, inputs: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor]:
        if self.compiles:
            weights = self.weight_ih, self.bias_ih, self.weight_hh, self.bias_hh
            return compiled_scan(self.name, state, inputs, *weights, head.weight, head.bias)
        outputs, state = self._library_scan(state, inputs)
        return head(outputs), state

    def _library_scan(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The function behind torch's own layer, which on a GPU is cuDNN's."""
        layer = getattr(torch, "rnn_tanh" if self.name == "rnn" else self.name)
        first = [part.contiguous() for part in state[None].split(self.output_size, -1)]
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False}
        with warnings.catch_warnings(action="ignore"):  # that cuDNN copies the weights
            hidden = first if len(first) == 2 else first[0]
            outputs, *last = layer(inputs, hidden, weights, train=True, batch_first=True, **options)
        return outputs, torch.cat(last, -1)[0]
