"""The basal-ganglia (BG) controller: a linear bandit that picks an action before a transition."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayexp.custom_models.kernels.vectors import bare

ACTIONS = "GO", "GO_NO_LEARN", "WAIT", "ABORT"
GO, GO_NO_LEARN, WAIT, ABORT = range(4)
FEATURES = 5
LATE_STEPS = 6
_SILENT, _RATE = 1e-6, 0.05


class Controller(NamedTuple):
    actions: int  # how many of ACTIONS it may take; 0 is the Standard controller
    epsilon: float
    temperature: float
    wait: int
    samples: bool
    rate: float  # 1 while it learns, and 0 once it is frozen
    weights: NDArray[np.float64]  # [len(ACTIONS), FEATURES]
    features: NDArray[np.float64]
    odds: NDArray[np.float64]


@bare()
def silent_share(mass: NDArray[np.float32]) -> float:
    silent = 0
    for value in mass:
        silent += value <= _SILENT
    return silent / len(mass)


@bare()
def describe(controller: Controller, mass: NDArray[np.float32], tail: int) -> None:
    """Set the features from the summed activity at each step of a stretch."""
    steps, features = len(mass), controller.features
    features[0], features[1], features[4] = 0, 0, steps
    for step in range(steps):
        features[0] += mass[step] / tail if step >= steps - tail else 0
        features[1] += mass[step] / steps
        if mass[step] <= _SILENT:
            features[4] = min(features[4], step)
    features[2] = silent_share(mass[steps - tail :])
    features[3] = silent_share(mass[max(steps - LATE_STEPS, 0) :])


@bare()
def choose(controller: Controller, explore: float, pick: float) -> int:
    """An action for the current features. `explore` and `pick` are uniform on [0, 1)."""
    actions, odds, best = controller.actions, controller.odds, 0
    for action in range(actions):
        odds[action] = 0
        for feature in range(FEATURES):
            odds[action] += controller.weights[action, feature] * controller.features[feature]
        if odds[action] > odds[best]:
            best = action
    if not controller.samples:
        return best
    if explore < controller.epsilon:
        return int(pick * actions)
    highest, summed = odds[best], 0.0
    for action in range(actions):
        summed += np.exp((odds[action] - highest) / controller.temperature)
        odds[action] = summed
    for action in range(actions):
        if pick * summed < odds[action]:
            return action
    return best


@bare()
def reward(controller: Controller, action: int, amount: float) -> None:
    for feature in range(FEATURES):
        change = controller.rate * _RATE * amount * controller.features[feature]
        controller.weights[action, feature] += change
