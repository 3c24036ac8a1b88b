"""Action-constrained pseudo-manifolds (Algorithm 5): noise that decodes to the real actions."""

import numpy as np

from rayexp.analysis.canonical import Matrix
from rayexp.custom_models.loop import Integers


def pseudo_centroids(
    action_counts: Matrix,
    periods: Integers,
    weight: Matrix,
    bias: Matrix,
    random: np.random.Generator,
) -> Matrix:
    """The mean pseudo-state of each cycle, from its `[cycles, actions]` counts or sums.

    A pseudo-state is unit Gaussian noise with its part in the readout's row space replaced, so
    that the step's action leads all others by the readout's typical logit on such noise. That is
    linear, so a cycle's mean is drawn directly.
    """
    steps = periods[:, None]
    noise = random.standard_normal((len(steps), weight.shape[1])) / np.sqrt(steps)
    logits = np.linalg.norm(weight, axis=1).mean() * action_counts / steps
    return noise + (logits - bias - noise @ weight.T) @ np.linalg.pinv(weight).T
