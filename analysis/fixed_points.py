"""Fixed and slow points of any map (Sussillo and Barak, 2013), with their spectra."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rayexp.analysis.systems import JACOBIAN_VALUES, StepFunction, in_double, jacobians

MAX_SIZE = 1024
_STALLED = 1e-6  # a share of the squared speed; a step that gains less has found a minimum


@dataclass(frozen=True)
class FixedPoints:
    """A row for each distinct point, slowest first. `speed` is the length of a step from it.

    A point is `fixed` if that is within the tolerance, and otherwise slow: a local minimum of
    speed. `eigenvalues` are its Jacobian's, largest first; it is `stable` if it is fixed and they
    are all inside the unit circle. `found` counts the starts that led to it, and `unfinished`
    those that reached no minimum.
    """

    states: Tensor
    speed: NDArray[np.float64]
    fixed: NDArray[np.bool_]
    stable: NDArray[np.bool_]
    eigenvalues: NDArray[np.complex128]
    found: NDArray[np.int64]
    unfinished: int


@torch.no_grad()
def fixed_points(
    step: StepFunction,
    states: Tensor | ArrayLike,
    input: Tensor | ArrayLike | None = None,
    *,
    tolerance: float = 1e-5,
    distinct: float = 0.01,
    iterations: int = 100,
) -> FixedPoints:
    """Minimise the speed of `step(state, input)` from each of `[starts, size]` `states`.

    `input` is one value, held constant. Points within `distinct`, in root mean square, are one.
    """
    starts = torch.as_tensor(states)
    if starts.ndim != 2 or not starts.numel() or not starts.isfinite().all():
        raise ValueError(f"states must be finite and [starts, size], not {list(starts.shape)}.")
    if (size := starts.shape[1]) > MAX_SIZE:
        raise ValueError(f"A state of {size:,} values is over the limit of {MAX_SIZE:,}.")
    drive = None if input is None else torch.as_tensor(input)[None]

    def advance(state: Tensor) -> Tensor:
        return step(state, None if drive is None else drive.expand(len(state), *drive.shape[1:]))

    starts = in_double(advance, starts if starts.is_floating_point() else starts.float())
    parts = starts.split(max(JACOBIAN_VALUES // size**2, 1))
    ends = [_descend(advance, part, tolerance, iterations) for part in parts]
    points, speeds, finished = (torch.cat(column) for column in zip(*ends, strict=True))
    order = speeds.argsort(stable=True)
    left, leaders, found = order[finished[order]], [], []
    while len(left):
        near = (points[left] - points[left[0]]).norm(dim=1) <= distinct * size**0.5
        leaders.append(int(left[0]))
        found.append(int(near.sum()))
        left = left[~near]
    spectra = [torch.linalg.eigvals(jacobians(advance, points[[k]]))[0].cpu() for k in leaders]
    values = np.array([sorted(v.tolist(), key=abs)[::-1] for v in spectra], complex).reshape(
        -1, size
    )
    speed = speeds[leaders].double().numpy(force=True)
    stable = (fixed := speed <= tolerance) & (np.abs(values[:, 0]) < 1)
    counts = np.array(found, np.int64), int((~finished).sum())
    return FixedPoints(points[leaders], speed, fixed, stable, values, *counts)


def _descend(
    advance: StepFunction, state: Tensor, tolerance: float, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Levenberg-Marquardt. It goes on well past `tolerance`, since slow units move little."""
    state, eye = state.clone(), torch.eye(state.shape[1]).to(state)
    change = advance(state.clone()) - state
    cost, damping = change.square().sum(1), state.new_full([len(state)], 1e-2)
    finished = torch.zeros_like(cost, dtype=torch.bool)
    for _ in range(iterations):
        if not len(rows := torch.nonzero(~finished & cost.isfinite())[:, 0]):
            break
        slope = jacobians(advance, state[rows]) - eye
        normal = slope.mT @ slope + damping[rows, None, None] * eye
        move = torch.linalg.solve_ex(normal, slope.mT @ change[rows, :, None])[0][..., 0]
        tried = state[rows] - move
        moved = advance(tried.clone()) - tried
        gain = cost[rows] - (new := moved.square().sum(1))
        hoped = cost[rows] - (change[rows] - (slope @ move[..., None])[..., 0]).square().sum(1)
        better = gain > 0
        stalled = (gain.abs() <= _STALLED * cost[rows]) | (damping[rows] > 1e6)
        finished[rows] = stalled | (better & (new <= (1e-4 * tolerance) ** 2))
        taken = rows[better]
        state[taken], change[taken], cost[taken] = tried[better], moved[better], new[better]
        damping[rows] *= torch.where(
            gain > 0.25 * hoped, torch.where(gain > 0.75 * hoped, 0.2, 1), 4
        )
    return state, cost.sqrt(), finished | (cost <= tolerance**2)
