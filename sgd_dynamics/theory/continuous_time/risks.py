"""Risks that are evaluated at many points at once, and the points where their gradient is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.theory.mapping import vectorizes
from sgd_dynamics.theory.replicas import block_size

# The memory of a pass over all examples is scaled up from that of so many.
_PROBE = 256


class Risk(ABC):
    """R at a batch of points. Subclass it where `torch.vmap` cannot batch a plain function."""

    @abstractmethod
    def values(self, points: Tensor) -> Tensor:
        """R at each row of `points`: (m, d) to (m,)."""

    def gradients(self, points: Tensor) -> Tensor:
        """∇R at each row of `points`: (m, d) to (m, d)."""
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            return torch.autograd.grad(self.values(points).sum(), points)[0]


class Quadratic(Risk):
    """R(y) = ½(y − minimum)ᵀ·hessian·(y − minimum), for a (d, d) matrix."""

    def __init__(self, hessian: Tensor, minimum: Tensor | float = 0.0) -> None:
        if hessian.ndim != 2 or hessian.shape[0] != hessian.shape[1]:
            raise ValueError(f"hessian must have shape (d, d), not {tuple(hessian.shape)}")
        self.hessian = (hessian + hessian.T) / 2
        self.minimum = minimum

    def values(self, points: Tensor) -> Tensor:
        return ((points - self.minimum) * self.gradients(points)).sum(1) / 2

    def gradients(self, points: Tensor) -> Tensor:
        return (points - self.minimum) @ self.hessian.to(points)


class _Function(Risk):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._batched = torch.vmap(function)

    def values(self, points: Tensor) -> Tensor:
        values = self._batched(points)
        if values.numel() != len(points):
            raise ValueError(
                f"The risk must return one number, not shape {tuple(values.shape[1:])}"
            )
        return values.flatten()


class _SmallObjective(Risk):
    """Several points in each pass over all the examples."""

    def __init__(self, objective: Objective, points_per_pass: int) -> None:
        everything = torch.arange(objective.n, device=objective.device)
        loss = partial(objective.batch_loss, indices=everything)
        self._values = torch.vmap(loss, chunk_size=points_per_pass)
        self._gradients = torch.vmap(torch.func.grad(loss), chunk_size=points_per_pass)

    def values(self, points: Tensor) -> Tensor:
        return self._values(points)

    def gradients(self, points: Tensor) -> Tensor:
        return self._gradients(points)


class _LargeObjective(Risk):
    """One point at a time, in the objective's own chunks and batch-norm groups."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def values(self, points: Tensor) -> Tensor:
        return torch.stack([self._objective.at(point).loss() for point in points])

    def gradients(self, points: Tensor) -> Tensor:
        return torch.stack([self._objective.at(point).gradient() for point in points])


def as_risk(risk: Risk | Objective | Callable[[Tensor], Tensor]) -> Risk:
    """A `Risk` from an objective, or from a differentiable function of one point (d,)."""
    if isinstance(risk, Risk):
        return risk
    if not isinstance(risk, Objective):
        return _Function(risk)
    probe = min(risk.n, _PROBE)
    with untouched(risk.device):
        points_per_pass = block_size(risk, probe) * probe // risk.n
        together = points_per_pass > 1 and not risk.interacting and vectorizes(risk)
    return _SmallObjective(risk, points_per_pass) if together else _LargeObjective(risk)


@dataclass(frozen=True)
class Limit:
    """`points` (m, d) with ∇R ≈ target, and each one's ‖∇R − target‖ in `residuals` (m,)."""

    points: Tensor
    residuals: Tensor
    converged: bool


def invert_gradient(risk: Risk, targets: Tensor, start: Tensor, tolerance: float) -> Limit:
    """Solve ∇R(y) = target for each row, by minimizing R(y) − y·target with L-BFGS from `start`.

    It has converged if every residual is at most `tolerance`.
    """
    points = start.clone(memory_format=torch.contiguous_format)
    # L-BFGS ignores curvature below a fixed size, so the loss is given in units of the tolerance.
    unit = max(tolerance, torch.finfo(points.dtype).eps) ** 2
    entry_tolerance = tolerance / points.shape[1] ** 0.5
    solver = torch.optim.LBFGS(
        [points],
        max_iter=1000,
        history_size=10,
        tolerance_grad=entry_tolerance / unit,
        tolerance_change=0.0,
        line_search_fn="strong_wolfe",
    )

    @torch.no_grad()
    def tilted() -> Tensor:
        points.grad = (risk.gradients(points) - targets) / unit
        return (risk.values(points) - ((points - start) * targets).sum(1)).double().sum() / unit

    solver.step(tilted)
    residuals = (risk.gradients(points) - targets).norm(dim=1)
    return Limit(points.detach(), residuals, bool((residuals <= tolerance).all()))
