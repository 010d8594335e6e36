"""The default measurements of curvature and gradient noise."""

from dataclasses import dataclass
from typing import Any

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.callbacks.context import Context


@dataclass(frozen=True)
class HessianEigenvalues:
    """Logs hessian/lambda_1 … lambda_k, the largest eigenvalues of the loss's Hessian."""

    k: int = 5

    def __post_init__(self) -> None:
        whole_number("k", self.k, minimum=1)

    def announce(self, context: Context) -> None:
        context.request("hessian", self.k)

    def __call__(self, context: Context) -> dict[str, Any]:
        return _eigenvalues(context, "hessian", self.k)


@dataclass(frozen=True)
class CovarianceSpectrum:
    """Logs covariance/trace and lambda_1 … lambda_k, for the covariance of one example's gradient.

    On a subset, the standard error of λ is the spread of (v·Δg_z)² over examples, times √f.
    """

    k: int = 5

    def __post_init__(self) -> None:
        whole_number("k", self.k, minimum=1)

    def announce(self, context: Context) -> None:
        context.request("covariance", self.k)

    def __call__(self, context: Context) -> dict[str, Any]:
        if not context.objective.separable:
            sharded = context.objective.sharded
            return {"covariance/trace": context.trace("covariance")} if sharded else {}
        spectrum = _eigenvalues(context, "covariance", self.k)
        return {"covariance/trace": context.trace("covariance"), **spectrum}


@dataclass(frozen=True)
class FisherTrace:
    """Logs fisher/trace, with labels drawn from the model, and empirical_fisher/trace."""

    def __call__(self, context: Context) -> dict[str, Any]:
        objective = context.objective
        has_moments = objective.separable or objective.sharded
        defined = {"fisher": objective.has_fisher, "empirical_fisher": has_moments}
        return {f"{name}/trace": context.trace(name) for name in defined if defined[name]}


def _eigenvalues(context: Context, name: str, k: int) -> dict[str, Any]:
    spectrum = context.spectrum(name, k)
    values = {f"{name}/lambda_{i + 1}": spectrum.estimate(i) for i in range(min(k, spectrum.k))}
    return {**values, f"{name}/converged": spectrum.pairs.converged}
