"""Gaussian noise with the covariance C of the examples' gradients, without forming C.

For ξ standard normal in n dimensions, n^(−1/2)·Σ_z ξ_z (g_z − g) has covariance C, and it is the
gradient of a weighted loss: one backward pass.
"""

import math
import sys
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.objective import Objective
from sgd_dynamics.samplers import EpochSampler
from sgd_dynamics.statistics import batch_variance_factor
from sgd_dynamics.theory.continuous_time.brownian import EpochedBrownianMotion
from sgd_dynamics.theory.fluctuations import noise_as_weights

# Up to this many numbers, the examples' gradients are kept: one product then serves all paths.
_KEPT = 2**22


class CovarianceRoot:
    """σ of shape (d, n) with σσᵀ = (lr/batch_size)·C, at the objective's weights."""

    def __init__(self, objective: Objective, *, lr: float, batch_size: int = 1) -> None:
        positive("lr", lr)
        self.objective = objective
        self.shape = (objective.dim, objective.n)
        self._scale = math.sqrt(lr / whole_number("batch_size", batch_size, minimum=1))

    def __matmul__(self, noise: Tensor) -> Tensor:
        """σ·noise, for `noise` of shape (n,) or (n, m)."""
        d, n = self.shape
        noise = noise.to(self.objective.theta)
        if d * max(d, n) <= _KEPT:
            return self._matrix @ noise
        return self._scale * self.objective.gradient(noise_as_weights(noise))

    @cached_property
    def _matrix(self) -> Tensor:
        gradients = self.objective.slopes(torch.eye(self.objective.dim).to(self.objective.theta))
        return self._scale * noise_as_weights(gradients).T / self.objective.n


def noise_weights(
    scheme: type[EpochSampler], n: int, batch_size: int, seed: int = 0
) -> Iterator[Tensor]:
    """Weights w, (n,) in float64, for step after step of GD with a scheme's noise, without end.

    `objective.gradient(w)` is Gaussian with the covariance of a batch gradient's noise at the
    objective's weights, and `objective.gradient(1 + w)` adds the full gradient to it. Without
    replacement that covariance is C·(n − b)/(b(n − 1)), an epoch's noise sums to zero, and epochs
    repeat or reverse as the scheme's orders do. With replacement it is C/b, and steps are
    independent. An epoch is ⌈n/b⌉ steps, which all get the noise of a whole batch.
    """
    whole_number("n", n, minimum=2)
    b = min(whole_number("batch_size", batch_size, minimum=1), n)
    steps = math.ceil(n / b)
    motion = EpochedBrownianMotion(scheme, period=steps, dim=n, seed=seed, pinned=True)
    variance = 1 / batch_size
    if not motion.is_ordinary and steps > 1:
        # A bridge's increment over one of k steps has variance 1 − 1/k.
        variance = batch_variance_factor(n, b) / (1 - 1 / steps)
    increments = motion.increments(sys.maxsize, steps)
    return (math.sqrt(variance) * noise_as_weights(increment[0]) for increment in increments)
