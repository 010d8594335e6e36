"""Hessian products from gradients alone: (g(θ + εv) − g(θ − εv))/2ε, for a unit vector v."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from sgd_dynamics.linalg.shards import WHOLE

# Steps ε to choose from. In float64 they can be so small that hardly any crosses a kink.
STEPS = {torch.float64: (1e-5, 1e-6, 1e-7), torch.float32: (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4)}
ONE_SIDED = 1e-2
DIFFERENCE_TOL = 1e-3  # the largest `error` of products that can be trusted


class Differences:
    """Products at `theta`, with a step that is chosen and checked on the gradient's direction.

    `error` is how far, relatively, the products at that step and the next were apart. `norm` is the
    length of a vector, for callers that hold only a part of each. A given `step` is taken as it is.
    """

    def __init__(
        self,
        gradient: Callable[[Tensor], Tensor],
        theta: Tensor,
        norm: Callable[[Tensor], float] = WHOLE.norm,
        step: float | None = None,
    ) -> None:
        self._gradient, self._theta, self._norm = gradient, theta, norm
        self.dtype = theta.dtype
        self.error, self.step = self._chosen() if step is None else (0.0, step)

    @cached_property
    def centre(self) -> Tensor:
        """The gradient at `theta`."""
        return self._gradient(self._theta)

    def _chosen(self) -> tuple[float, float]:
        norm = self._norm
        direction = self.centre if norm(self.centre) > 0 else torch.ones_like(self._theta)
        trials = ((step, self._product(direction, step)) for step in STEPS[self.dtype])
        return min((norm(a - b) / (norm(b) or 1.0), step) for (_, a), (step, b) in pairwise(trials))

    def __call__(self, vector: Tensor) -> Tensor:
        return self._product(vector, self.step)

    def _product(self, vector: Tensor, step: float) -> Tensor:
        step /= self._norm(vector) or 1.0
        ahead, behind = (
            self._gradient(self._theta.add(vector, alpha=move)) for move in (step, -step)
        )
        if self.dtype != torch.float64:
            return (ahead - behind).div_(2 * step)
        ahead, behind = (ahead - self.centre).div_(step), (self.centre - behind).div_(step)
        # Over so small a step the two sides part only if one of them jumped at a kink.
        smaller = min(ahead, behind, key=self._norm)
        if self._norm(ahead - behind) > ONE_SIDED * self._norm(smaller):
            return smaller
        return ahead.add_(behind).div_(2)
