"""SGD without replacement as a Young differential equation, solved path by path (Perko).

dY = −u(t)·∇R(Y) dt + u(t)·σ dŴ
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.samplers import SingleShuffle
from sgd_dynamics.theory.continuous_time.brownian import EpochedBrownianMotion
from sgd_dynamics.theory.continuous_time.gradient_noise import CovarianceRoot
from sgd_dynamics.theory.continuous_time.paths import Paths, record
from sgd_dynamics.theory.continuous_time.risks import Limit, Risk, as_risk, invert_gradient

Method = Literal["heun", "euler"]
Schedule = Callable[[float], float]


@dataclass(frozen=True, eq=False)
class Solution(Paths):
    """Paths of a `YoungEquation`, and where they are heading."""

    equation: YoungEquation = field(repr=False)

    @cached_property
    def limit(self) -> Limit:
        """Where each path is predicted to end; see `YoungEquation.limit`. Found on first use."""
        return self.equation.limit(self.values[:, -1])


class YoungEquation:
    """dY = −u(t)·∇R(Y) dt + u(t)·σ dŴ, with Ŵ the given `motion`.

    `risk` is an `Objective`, a `Risk`, or a differentiable function from (d,) to a number.
    `sigma` is a number, a diagonal (d,), a matrix (d, motion.dim) or a `CovarianceRoot`; for SGD
    at rate h with batches of b, σσᵀ = h·C/b. `schedule` is u, such as `PowerLaw(c, beta)`, and
    is 1 by default.
    """

    def __init__(
        self,
        risk: Risk | Objective | Callable[[Tensor], Tensor],
        motion: EpochedBrownianMotion,
        *,
        sigma: float | Tensor | CovarianceRoot,
        schedule: Schedule | None = None,
    ) -> None:
        self.risk = as_risk(risk)
        self.motion = motion
        self.schedule = schedule or (lambda t: 1.0)
        self.sigma = _checked_sigma(sigma, motion.dim)
        self.dim = self.sigma.shape[0]
        if isinstance(risk, Objective) and risk.dim != self.dim:
            raise ValueError(
                f"sigma moves {self.dim} coordinates, but the objective has {risk.dim} parameters"
            )

    def solve(
        self,
        start: Tensor,
        *,
        epochs: int,
        steps_per_epoch: int,
        paths: int = 1,
        method: Method = "heun",
        record_every: int = 1,
    ) -> Solution:
        """Y from `start`, (d,) or (paths, d), at step 0, every `record_every` steps and the last.

        It is computed in the dtype and on the device of `start`. Records over 4 GiB are refused.
        """
        steps = self.steps(
            start, epochs=epochs, steps_per_epoch=steps_per_epoch, paths=paths, method=method
        )
        dt = self.motion.period / steps_per_epoch
        with untouched(start.device if isinstance(start, Tensor) else None):
            kept = record(steps, epochs * steps_per_epoch, record_every, dt)
        return Solution(kept.times, kept.values, self)

    def steps(
        self,
        start: Tensor,
        *,
        epochs: int,
        steps_per_epoch: int,
        paths: int = 1,
        method: Method = "heun",
    ) -> Iterator[Tensor]:
        """Y at time 0 and after each step, (paths, d) each, in constant memory.

        Both methods have order 1 along a path. Heun's takes two gradients a step and has order 2
        in the mean; Euler's takes one, and on SGD's own grid it is GD plus noise.
        """
        if method not in ("heun", "euler"):
            raise ValueError(f"method must be 'heun' or 'euler', not {method!r}")
        increments = self.motion.increments(epochs, steps_per_epoch, paths)
        return self._walk(self._points(start, paths), increments, steps_per_epoch, method)

    def limit(self, near: Tensor) -> Limit:
        """The point of each path where ∇R(Y) = σ·Ŵ(T)/T, searched from `near` (paths, d).

        For a strongly convex risk and u = (1 + ct)^(−β), the path tends to it. For a pinned or
        ordinary motion it is the minimum of R. With another risk it is a local solution, and with
        a schedule that does not decay the path keeps moving about it. It counts as converged when
        the residuals are 1e-5 (in float32, 1e-2) of the largest gradient at `near`, or of σ/√T if
        that is larger.
        """
        with untouched(near.device):
            targets = self._noise(self.motion.slope(len(near)).to(near))
            unpinned = replace(self.motion, scheme=SingleShuffle, pinned=False)
            typical = self._noise(unpinned.slope(len(near)).to(near))
            scale = torch.cat([self.risk.gradients(near), typical]).norm(dim=1).max()
            relative = 1e-5 if near.dtype == torch.float64 else 1e-2
            return invert_gradient(self.risk, targets, near, relative * float(scale))

    def _walk(
        self, points: Tensor, increments: Iterator[Tensor], steps_per_epoch: int, method: Method
    ) -> Iterator[Tensor]:
        dt = self.motion.period / steps_per_epoch
        points = points.clone()
        yield points
        for step, increment in enumerate(increments):
            u = float(self.schedule((step + 0.5 if method == "heun" else step) * dt))
            slope = self.risk.gradients(points)
            moved = torch.add(points, self._noise(increment.to(points)), alpha=u)
            if method == "heun":
                slope = (slope + self.risk.gradients(moved.sub(slope, alpha=u * dt))) / 2
            points = moved.sub_(slope, alpha=u * dt)
            if (step + 1) % steps_per_epoch == 0 and not points.isfinite().all():
                raise FloatingPointError(
                    f"A path is no longer finite in epoch {step // steps_per_epoch}. The step, "
                    f"{dt:g}, must stay under 2 over the risk's curvature: raise steps_per_epoch."
                )
            yield points

    def _noise(self, increments: Tensor) -> Tensor:
        """σ times each row of (paths, motion.dim)."""
        if isinstance(self.sigma, CovarianceRoot):
            return (self.sigma @ increments.T).T.to(increments)
        sigma = self.sigma.to(increments)
        return increments * sigma if sigma.ndim == 1 else increments @ sigma.T

    def _points(self, start: Any, paths: int) -> Tensor:
        if not (isinstance(start, Tensor) and start.is_floating_point()):
            start = torch.as_tensor(start, dtype=torch.float64)
        if start.shape not in ((self.dim,), (paths, self.dim)):
            raise ValueError(
                f"start has shape {tuple(start.shape)}, but sigma and the motion move {self.dim} "
                f"coordinates, so it must be ({self.dim},) or ({paths}, {self.dim}). For a start "
                "of length d, give the motion dim=d, or sigma the shape (d, dim)."
            )
        return start.detach().expand(paths, self.dim)


def _checked_sigma(sigma: float | Tensor | CovarianceRoot, dim: int) -> Tensor | CovarianceRoot:
    if not isinstance(sigma, CovarianceRoot):
        sigma = torch.as_tensor(sigma, dtype=torch.float64).detach()
        sigma = sigma.expand(dim) if sigma.ndim == 0 else sigma
        if not sigma.isfinite().all():
            raise ValueError("sigma must be finite")
    if len(sigma.shape) > 2 or sigma.shape[-1] != dim:
        raise ValueError(
            f"sigma has shape {tuple(sigma.shape)}, but the motion has dim={dim}: it must be a "
            f"number, a diagonal ({dim},) or a matrix (d, {dim})"
        )
    return sigma
