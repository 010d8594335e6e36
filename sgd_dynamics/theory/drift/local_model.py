"""The quadratic model of the mean loss, known by Hessian products and a bound on its spectrum."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sgd_dynamics.curvature import Hessian
from sgd_dynamics.linalg import Eigenpairs
from sgd_dynamics.objective import Objective

# The eigensolver's default tolerance.
_TOP_ERROR = 1e-3


@dataclass(frozen=True)
class LocalModel:
    """g + wθ and H + wI for a weight decay w. The spectrum lies in [lower, upper], if `certain`.

    `objective` gives g and the examples' fluctuations. It may hold a part of those of `hessian`.
    """

    objective: Objective
    hessian: Hessian
    weight_decay: Tensor
    lower: float
    upper: float
    certain: bool

    @classmethod
    def of(
        cls, hessian: Hessian, top: Eigenpairs, c: float, weight_decay: Tensor | float = 0.0
    ) -> Self:
        """Bound the spectrum from below to within 1/c, beyond which (1 − ηλ)^k would magnify it."""
        require_finite(top.values)
        objective, largest = hessian.objective, float(top.values[0])
        upper = largest + min(float(top.residuals[0]), _TOP_ERROR * abs(largest))
        # The smallest eigenvalue often lies in a cluster at zero, which has no relative tolerance.
        shift, ones = upper + 1 / c, torch.ones_like(objective.theta)
        tol = 1 / max(c * abs(upper), 20)
        bottom = hessian.scaled(ones, shift=-shift * ones).bottom(1, tol=tol)
        smallest = float(bottom.values[0])
        lower = shift + smallest - min(float(bottom.residuals[0]), tol * abs(smallest))
        decay = torch.as_tensor(weight_decay).to(ones)
        certain = top.converged and bottom.converged
        return cls(
            objective,
            hessian,
            decay,
            lower + float(decay.min()),
            upper + float(decay.max()),
            certain,
        )

    def gradient(self) -> Tensor:
        """(d,)."""
        return self.objective.gradient() + self.weight_decay * self.objective.theta

    def product(self, rows: Tensor) -> Tensor:
        """The Hessian times each of the `rows` (m, d)."""
        return (self.hessian @ rows.T).T.addcmul(self.weight_decay, rows)


def require_finite(values: Tensor) -> None:
    """Refuse a Hessian with these entries or eigenvalues unless all are finite."""
    if not values.isfinite().all():
        raise ValueError("The Hessian is not finite: the model has diverged, or its data holds NaN")
