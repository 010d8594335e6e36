"""Callbacks for the rest of the spectrum: its sum, its lower end, its density and the diagonal."""

from dataclasses import dataclass
from typing import Any

from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.estimation.estimator import MATRICES
from sgd_dynamics.estimation.parts import with_subset_error
from sgd_dynamics.instruments import plot_density_history, plot_diagonal, pyhessian_eigenvalues
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective


@dataclass(frozen=True)
class HessianTrace:
    """Logs hessian/trace. Probing stops at a relative standard error of `tol`."""

    tol: float = 0.02

    def __call__(self, context: Context) -> dict[str, Any]:
        if context.objective.sharded:
            return {"hessian/trace": context.trace("hessian")}

        def measure(objective: Objective, tol: float = 3 * self.tol) -> dict[str, Estimate]:
            return {"hessian/trace": Hessian(objective).trace(tol)}

        whole = measure(context.objective, self.tol)
        return with_subset_error(context.objective, context.subset_factor, whole, measure)


@dataclass(frozen=True)
class BottomEigenvalue:
    """Logs hessian/lambda_min, the most negative eigenvalue."""

    def __call__(self, context: Context) -> dict[str, Any]:
        objective, start = context.objective, context.state.get("start/bottom")
        fits = start is not None and len(start) == objective.dim
        bottom = context.bottom(start if fits else None)
        context.state["start/bottom"] = bottom.pairs.vectors[:, 0]
        return {
            "hessian/lambda_min": bottom.estimate(0),
            "hessian/lambda_min_converged": bottom.pairs.converged,
        }


@dataclass(frozen=True)
class _OfMatrix:
    matrix: str = "hessian"

    def __post_init__(self) -> None:
        if self.matrix not in MATRICES:
            raise ValueError(f"matrix must be one of {list(MATRICES)}, not {self.matrix!r}.")


@dataclass(frozen=True)
class SpectralDensity(_OfMatrix):
    """Draws the density of `matrix` and a heat map of it over training, and records its nodes."""

    resolution: float = 0.01
    probes: int = 1

    def __call__(self, context: Context) -> dict[str, Any]:
        # A new probe each time, so that one probe's error does not look like a lasting feature.
        matrix = getattr(context, self.matrix)
        density = matrix.density(self.resolution, probes=self.probes, seed=context.step)
        key = f"{self.matrix}/density"
        values = {
            f"{key}_nodes": density.nodes.tolist(),
            f"{key}_counts": (density.dim * density.weights).tolist(),
            f"{key}_width": density.width,
            f"{key}_converged": density.converged,
        }
        if not (context.draws and density.width > 0):
            return values
        earlier = [record for record in context.records if record["step"] < context.step]
        history = plot_density_history([*earlier, {"step": context.step, **values}], self.matrix)
        return {**values, key: density.plot(), f"{key}_history": history}


@dataclass(frozen=True)
class Diagonal(_OfMatrix):
    """Draws the diagonal of `matrix`, and logs its largest entry and its relative error."""

    tol: float = 0.1
    max_draws: int = 64

    def __call__(self, context: Context) -> dict[str, Any]:
        diagonal = getattr(context, self.matrix).diagonal(self.tol, self.max_draws)
        key, error = f"{self.matrix}/diagonal", diagonal.stderr.norm()
        return {
            f"{key}_max": diagonal[int(diagonal.value.argmax())],
            f"{key}_error": error / diagonal.value.norm() if error else 0.0,
            key: plot_diagonal(diagonal) if context.draws else None,
        }


@dataclass(frozen=True)
class PyHessianEigenvalues:
    """Logs pyhessian/lambda_1 … lambda_k by PyHessian itself, and its first one's gap to ours."""

    k: int = 1
    batch_size: int = 256

    def announce(self, context: Context) -> None:
        context.uniform.request("hessian", 1)

    def __call__(self, context: Context) -> dict[str, Any]:
        theirs = pyhessian_eigenvalues(
            context.objective, self.k, batch_size=self.batch_size, seed=context.step
        )
        ours = context.uniform.top("hessian", 1).values[0]
        values = {f"pyhessian/lambda_{rank}": value for rank, value in enumerate(theirs, start=1)}
        return {**values, "pyhessian/difference": (theirs[0] - ours) / ours.abs()}
