"""Calls per second of each public function, small and ten times as large, beside the plain way."""

from functools import partial

import numpy as np
import torch
from scipy.optimize import least_squares
from scipy.spatial.distance import cdist
from sklearn.cross_decomposition import CCA
from torch.autograd.functional import jacobian

import rayexp
from benchmarks.timing import median_rate

WIDTH = 48
torch.manual_seed(0)
CELL = torch.nn.GRUCell(4, WIDTH).double().requires_grad_(False)
FIRST = torch.zeros(1, WIDTH).double()


def step(state, inputs):
    return CELL(inputs, state)


def drive(period):
    return torch.randn(period, 4, generator=torch.Generator().manual_seed(0)).double()


def find_cycle(period):
    inputs = drive(period)

    def trip(state):
        for row in inputs:
            state = step(state, row[None])
        return state

    def plain():
        """Given the period, it iterates until closure and differentiates one trip."""
        state = FIRST
        while ((new := trip(state)) - state).abs().max() > 1e-5:
            state = new
        return torch.linalg.eigvals(jacobian(trip, state, vectorize=True)[0, :, 0])

    return partial(rayexp.find_cycle, step, FIRST, inputs), plain


def lyapunov_exponent(steps):
    inputs = drive(steps)

    def plain():
        state, tangent, total = FIRST, torch.ones_like(FIRST), 0
        for row in inputs:
            state, tangent = torch.func.jvp(partial(step, inputs=row[None]), (state,), (tangent,))
            total, tangent = total + tangent.norm().log(), tangent / tangent.norm()
        return total / steps

    return partial(rayexp.lyapunov_exponent, step, FIRST, inputs, steps), plain


def lyapunov_spectrum(steps):
    inputs = drive(steps)

    def plain():
        state, frame, total = FIRST, torch.eye(WIDTH).double(), 0
        for row in inputs:
            slope = jacobian(partial(step, inputs=row[None]), state, vectorize=True)[0, :, 0]
            frame, triangle = torch.linalg.qr(slope @ frame)
            state, total = step(state, row[None]), total + triangle.diagonal().abs().log()
        return total / steps

    return partial(rayexp.lyapunov_spectrum, step, FIRST, inputs, steps), plain


def fixed_points(count):
    starts, held = torch.randn(count, WIDTH).double(), drive(1)

    def change(state):
        return step(state[None], held)[0] - state

    def plain():
        for start in starts.numpy():
            least_squares(
                lambda x: change(torch.tensor(x)).numpy(),
                start,
                lambda x: jacobian(change, torch.tensor(x), vectorize=True).numpy(),
                method="lm",
            )

    return partial(rayexp.fixed_points, step, starts, held[0]), plain


def potential_field(length):
    path, cells = (
        np.random.default_rng(0).uniform(0, 25, (length, 2)),
        np.argwhere(np.ones((25, 25))),
    )
    ours = partial(rayexp.potential_field, path, (25, 25))
    return ours, lambda: (1 - cdist(cells, path).min(1) / 15).clip(0)


def align(rows):
    neural, noise = np.random.default_rng(0).standard_normal((2, rows, WIDTH))
    behavior = neural[:, :20] + noise[:, :20] * np.arange(1, 21) / 5
    return partial(rayexp.align, neural, behavior), lambda: CCA(10).fit(neural, behavior)


SMALL = {
    find_cycle: 25,
    lyapunov_exponent: 1000,
    lyapunov_spectrum: 300,
    fixed_points: 20,
    potential_field: 100,
    align: 1000,
}


def run():
    torch.set_num_threads(1)
    cases = {}
    for prepare, small in SMALL.items():
        for size in small, 10 * small:
            ours, plain = (median_rate(lambda f=f: len([f()]), 3) for f in prepare(size))
            found = {"headline": True, "rayexp": ours, "peers": {"plain": plain}}
            cases[f"{prepare.__name__} {size}"] = found
    return {"unit": "calls/s", "cases": cases}
