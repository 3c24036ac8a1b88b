"""The equations of the RNN, GRU and LSTM, in torch's gate order.

A cell is elementwise. `x` and `r` hold, gate by gate, the affine maps of the input and of the
previous hidden state; `h` and `c` are the previous hidden and cell state. The same function runs
on tensors in torch and on vector registers in the compiled kernels.

Each `*_backward` takes the gradients of the new `h` and `c` too. It returns the gradients of `x`
and `r` (four each, unused gates last), and of the previous `h` and `c` by the direct path.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import sigmoid, tanh

Value = Any  # a tensor or a register
Gates = Sequence[Value]
Gradients = tuple[Gates, Gates, Value, Value]

ONE: Value = np.float32(1)  # a Python literal would widen the kernels' arithmetic


def rnn(x: Gates, r: Gates, h: Value, c: Value) -> tuple[Value, Value]:
    return tanh(x[0] + r[0]), c


def rnn_backward(x: Gates, r: Gates, h: Value, c: Value, dh: Value, dc: Value) -> Gradients:
    new, _ = rnn(x, r, h, c)
    d = dh * (ONE - new * new)
    return (d, d, d, d), (d, d, d, d), dh - dh, dc


def gru_gates(x: Gates, r: Gates) -> tuple[Value, Value, Value]:
    reset = sigmoid(x[0] + r[0])
    return reset, sigmoid(x[1] + r[1]), tanh(x[2] + reset * r[2])


def gru(x: Gates, r: Gates, h: Value, c: Value) -> tuple[Value, Value]:
    _, keep, candidate = gru_gates(x, r)
    return candidate + keep * (h - candidate), c


def gru_backward(x: Gates, r: Gates, h: Value, c: Value, dh: Value, dc: Value) -> Gradients:
    reset, keep, candidate = gru_gates(x, r)
    d_candidate = dh * (ONE - keep) * (ONE - candidate * candidate)
    d_reset = d_candidate * r[2] * reset * (ONE - reset)
    d_keep = dh * (h - candidate) * keep * (ONE - keep)
    dx = d_reset, d_keep, d_candidate, dc
    return dx, (d_reset, d_keep, d_candidate * reset, dc), dh * keep, dc


def lstm_gates(x: Gates, r: Gates, c: Value) -> tuple[Value, Value, Value, Value, Value]:
    write, keep = sigmoid(x[0] + r[0]), sigmoid(x[1] + r[1])
    candidate, read = tanh(x[2] + r[2]), sigmoid(x[3] + r[3])
    return write, keep, candidate, read, keep * c + write * candidate


def lstm(x: Gates, r: Gates, h: Value, c: Value) -> tuple[Value, Value]:
    _, _, _, read, cell = lstm_gates(x, r, c)
    return read * tanh(cell), cell


def lstm_backward(x: Gates, r: Gates, h: Value, c: Value, dh: Value, dc: Value) -> Gradients:
    write, keep, candidate, read, cell = lstm_gates(x, r, c)
    squashed = tanh(cell)
    d_cell = dc + dh * read * (ONE - squashed * squashed)
    d = (
        d_cell * candidate * write * (ONE - write),
        d_cell * c * keep * (ONE - keep),
        d_cell * write * (ONE - candidate * candidate),
        dh * squashed * read * (ONE - read),
    )
    return d, d, dh - dh, d_cell * keep


class Cell(NamedTuple):
    forward: Callable[..., tuple[Value, Value]]
    backward: Callable[..., Gradients]
    gates: int
    vectors: int  # in the state: h alone, or h then c
    keep_gate: int | None  # the gate whose opening preserves memory


CELLS = {
    "rnn": Cell(rnn, rnn_backward, gates=1, vectors=1, keep_gate=None),
    "gru": Cell(gru, gru_backward, gates=3, vectors=1, keep_gate=1),
    "lstm": Cell(lstm, lstm_backward, gates=4, vectors=2, keep_gate=1),
}
