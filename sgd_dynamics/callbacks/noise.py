"""Callbacks for the gradient noise. `instruments.Noise` defines each value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.estimation.parts import with_subset_error
from sgd_dynamics.instruments.noise import VECTOR_TOL, Noise
from sgd_dynamics.linalg import Eigenpairs, Estimate

_MATRICES = ("hessian", "covariance")


@dataclass(frozen=True)
class NoiseGeometry:
    """Logs the noise scale and tr(HC), and how the top `k` directions of H and C lie."""

    k: int = 5
    tol: float = 0.05

    def __post_init__(self) -> None:
        whole_number("k", self.k, minimum=1)

    def announce(self, context: Context) -> None:
        for name in _MATRICES:
            context.request(name, self.k, VECTOR_TOL)

    def __call__(self, context: Context) -> dict[str, Any]:
        noise = _noise(context)

        def measure(part: Noise) -> dict[str, Estimate]:
            tol = self.tol if part is noise else 3 * self.tol
            return {
                "noise/hessian_weighted_trace": part.hessian_weighted_trace(tol),
                "noise/overlap": part.overlap(self.k),
                "noise/gradient_share": part.gradient_share(self.k),
            }

        return {
            "noise/scale": noise.scale(),
            "noise/conditioning": noise.conditioning(self.k),
            "noise/gradient_resolved": noise.gradient_is_resolved(),
            **_by_parts(context, measure),
            "noise/converged": all(
                context.uniform.top(name, self.k).converged for name in _MATRICES
            ),
        }


@dataclass(frozen=True)
class GradientTests:
    """Logs the norm, inner-product and orthogonality tests at the run's batch size."""

    def __call__(self, context: Context) -> dict[str, Any]:
        noise, batch_size = _noise(context), context.setting.batch_size
        return {
            "noise/norm_test": noise.norm_test(batch_size),
            "noise/inner_test": noise.inner_test(batch_size),
            "noise/orthogonality_test": noise.orthogonality_test(batch_size),
            "noise/gradient_resolved": noise.gradient_is_resolved(),
        }


@dataclass(frozen=True)
class SignalToNoise:
    """Logs noise/signal_to_noise, the mean over parameters of g²/variance."""

    def __call__(self, context: Context) -> dict[str, Any]:
        return _by_parts(context, lambda part: {"noise/signal_to_noise": part.signal_to_noise()})


@dataclass(frozen=True)
class TIC:
    """Logs noise/tic and noise/tic_diagonal, two forms of Takeuchi's information criterion."""

    def __call__(self, context: Context) -> dict[str, Any]:
        def measure(part: Noise) -> dict[str, Estimate]:
            return {"noise/tic": part.tic(), "noise/tic_diagonal": part.tic_diagonal()}

        return _by_parts(context, measure)


def _noise(context: Context) -> Noise:
    def top(name: str, k: int) -> Eigenpairs:
        return context.top(name, k, VECTOR_TOL)

    return context.shared("noise", lambda: Noise(context.objective, _population(context), top))


def _population(context: Context) -> int:
    return max(context.setting.n, context.objective.n)


def _by_parts(context: Context, measure: Callable[[Noise], dict[str, Estimate]]) -> dict[str, Any]:
    return with_subset_error(
        context.objective,
        context.subset_factor,
        measure(_noise(context)),
        lambda part: measure(Noise(part, _population(context))),
        unshrunk=("noise/overlap", "noise/gradient_share", "noise/tic_diagonal"),
    )
