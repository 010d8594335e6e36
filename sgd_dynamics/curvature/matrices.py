"""The four matrices, for examples z with losses ℓ_z, gradients g_z and mean gradient g."""

import math
from dataclasses import replace
from typing import Any, ClassVar, cast

from torch import Tensor

from sgd_dynamics.curvature.example_space import RootWeights, top_from_gram
from sgd_dynamics.curvature.fisher_diagonal import fisher_diagonal
from sgd_dynamics.curvature.fisher_traces import fisher_trace
from sgd_dynamics.curvature.hessian_minus_fisher import remainder_draws
from sgd_dynamics.curvature.hessian_trace import hessian_trace
from sgd_dynamics.curvature.matrix import DiagonalSource, Matrix
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.linalg.dense import DENSE_DIM, exact_diagonal
from sgd_dynamics.objective import Objective


class Hessian(Matrix):
    """The Hessian of the objective."""

    def __matmul__(self, v: Tensor) -> Tensor:
        return self.objective.hessian_product(v)

    @property
    def flaw(self) -> str | None:
        return self.objective.flaw

    def trace(self, tol: float | None = None) -> Estimate:
        if not self._trusted():
            return Estimate(super().trace(tol).value, math.nan)
        if self.dim <= DENSE_DIM or not (self.objective.separable and self.objective.has_fisher):
            return super().trace(tol)
        return hessian_trace(self.objective, tol) or Estimate(float(exact_diagonal(self).sum()))

    def _diagonal_source(self) -> DiagonalSource:
        objective = self.objective
        if not (objective.separable and objective.has_fisher):
            return super()._diagonal_source()
        linear = remainder_draws(objective, range(0)) is None
        fisher = _squares(objective, fisher=True)
        if linear:
            return fisher

        def draw(seed: int) -> Tensor:
            (rest,) = cast(Tensor, remainder_draws(objective, range(seed, seed + 1), entries=True))
            return rest + (fisher if isinstance(fisher, Tensor) else fisher(seed))

        return draw


class Fisher(Matrix):
    """The Gauss-Newton matrix mean_z J_zᵀ (∂²ℓ_z/∂output²) J_z, with logits as the output.

    Under cross-entropy it is the Fisher matrix, with labels drawn from the model.
    """

    def __matmul__(self, v: Tensor) -> Tensor:
        return self.objective.fisher_product(v)

    def trace(self, tol: float | None = None) -> Estimate:
        if not self.objective.separable:
            return super().trace(tol)
        return fisher_trace(self.objective, fisher=True, tol=tol).total

    def _diagonal_source(self) -> DiagonalSource:
        if not self.objective.separable:
            return super()._diagonal_source()
        return _squares(self.objective, fisher=True)


class _GradientMoment(Matrix):
    """The second moment of the examples' gradients, about their mean if `centred`."""

    centred: ClassVar[bool]

    def __matmul__(self, v: Tensor) -> Tensor:
        roots = RootWeights(self.objective, self.centred)
        return self.objective.gradient(
            roots.transposed_times(roots.times(self.objective.slopes(v)))
        )

    def _top(self, k: int, start: Eigenpairs | Tensor | None, **options: Any) -> Eigenpairs:
        pairs = top_from_gram(self.objective, self.centred, k, start, **options)
        return pairs or super()._top(k, start, **options)


class EmpiricalFisher(_GradientMoment):
    """mean_z g_z g_zᵀ."""

    centred = False

    def trace(self, tol: float | None = None) -> Estimate:
        return fisher_trace(self.objective, fisher=False, tol=tol).total

    def _diagonal_source(self) -> DiagonalSource:
        return _squares(self.objective, fisher=False)


class GradientCovariance(_GradientMoment):
    """mean_z (g_z − g)(g_z − g)ᵀ: the covariance of one example's gradient, divided by n."""

    centred = True

    def trace(self, tol: float | None = None) -> Estimate:
        mean = float(self.objective.gradient().square().sum())
        moment = fisher_trace(self.objective, fisher=False, tol=tol, less=mean).total
        if not moment.stderr and self._drowned(moment.value - mean):
            return GradientCovariance(self.objective.precise()).trace(tol)
        return Estimate(max(moment.value - mean, 0.0), moment.stderr)

    def _top(self, k: int, start: Eigenpairs | Tensor | None, **options: Any) -> Eigenpairs:
        pairs = super()._top(k, start, **options)
        if not self._drowned(float(pairs.values[0])):
            return pairs
        pairs = GradientCovariance(self.objective.precise())._top(k, pairs, **options)
        parts = {name: getattr(pairs, name).float() for name in ("values", "vectors", "residuals")}
        return replace(pairs, **parts)

    def _drowned(self, size: float) -> bool:
        """Whether subtracting g gᵀ in float32 leaves too few digits for a result of this size."""
        if self.objective.chunks.importance is not None:
            return False
        drowned = float(self.objective.gradient().square().sum()) > 100 * size
        return drowned and self.objective.precise().dtype != self.dtype

    def trace_terms(self) -> Tensor | None:
        """Each example's ‖g_z − g‖² (n,), whose mean is the trace; None if they are not known."""
        norms = fisher_trace(self.objective, fisher=False).terms
        if norms is None:
            return None
        gradient = self.objective.gradient()
        return norms.sum(1) - 2 * self.objective.slopes(gradient) + gradient.square().sum()

    def _diagonal_source(self) -> DiagonalSource:
        moment, mean = _squares(self.objective, fisher=False), self.objective.gradient().square()
        if isinstance(moment, Tensor):
            return (moment - mean).clamp(min=0)
        return lambda seed: moment(seed) - mean


def _squares(objective: Objective, fisher: bool) -> DiagonalSource:
    if (exact := fisher_diagonal(objective, fisher)) is not None:
        return exact
    return lambda seed: cast(Tensor, fisher_diagonal(objective, fisher, seed))
