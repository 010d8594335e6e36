"""The mean path of GD or of SGD, one step at a time."""

import math
from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from sgd_dynamics.curvature import Hessian
from sgd_dynamics.objective import Objective
from sgd_dynamics.seeds import torch_generator
from sgd_dynamics.theory.flows.edge import Edge
from sgd_dynamics.theory.flows.force import PROBE_TOL, probe_force
from sgd_dynamics.theory.flows.response import Response

# Eigenvalues are followed from this ηλ on. A run that starts beyond _FAR has no mean path.
_NEAR, _FAR = 1.85, 2.5
_MOST_AT_EDGE = 32
# An error in an eigenvalue passes for sharpening, of which one step has very little.
_EIGENVALUE_TOL = 1e-5


class Flow:
    """θ ← θ − η(g + ½∇⟨H, Σ⟩), for the Σ of a scheme's `noise` and of the oscillation at the edge.

    Without noise this is the central flow, in four substeps, with eigenpairs solved every second
    step. With noise, a new probe of its force is drawn and eigenpairs are solved every tenth step,
    and a step is cut in two only near the edge. The probes' errors average out along the path.
    """

    def __init__(self, noise: Response | None = None, seed: int = 0) -> None:
        self._noise, self._generator = noise, torch_generator(seed)
        self._refresh = 2 if noise is None else 10
        self._steps, self._force = 0, torch.zeros(())
        self._vectors: Tensor | None = None
        self._edge: Edge | None = None
        self._edge_noise = torch.zeros(0, 0)  # UᵀCU
        self._variances: deque[Tensor] = deque(maxlen=8)

    @property
    def oscillation(self) -> tuple[float, int]:
        """tr Σ at the edge, as a mean over the latest substeps, and the rank of the latest Σ."""
        if not self._variances:
            return 0.0, 0
        latest = self._variances[-1]
        total = sum(float(variances.sum()) for variances in self._variances)
        return total / len(self._variances), int((latest > 1e-6 * latest.sum()).sum())

    def gradient(self, objective: Objective, lr: float) -> Tensor:
        """The mean of g + ½∇⟨H, Σ⟩ over the next step, which starts at the objective's weights."""
        if not lr:
            return objective.gradient()
        if self._steps % self._refresh == 0:
            self._look(objective, lr)
        self._steps += 1
        substeps = 4 if self._noise is None else 2 if self._edge else 1
        start, time = objective.theta, lr / substeps
        force = self._force + self._steep_force(lr)
        total = torch.zeros_like(start)
        for substep in range(substeps):
            here = objective.at(start - time * total) if substep else objective
            slope = here.gradient() + force
            if self._edge and slope.isfinite().all():
                slope = self._edge.hold(slope, lr, time)
                self._variances.append(torch.linalg.eigvalsh(self._edge.covariance))
            total += slope
        return total / substeps

    def _look(self, objective: Objective, lr: float) -> None:
        """Renew the noise's force and the eigenpairs near the edge."""
        sharpness = math.inf
        if self._noise is not None:
            noise = _at(self._noise, lr, _NEAR)
            probe = probe_force(objective, noise, self._generator, PROBE_TOL)
            self._force, sharpness = probe.force, probe.sharpness or math.inf
        self._edge = self._near_edge(objective, lr) if lr * sharpness > _NEAR else None
        if self._edge is None:
            self._variances.clear()
        elif self._noise is not None:
            slopes = objective.slopes(self._edge.vectors).cpu().double()
            self._edge_noise = torch.atleast_2d(slopes.T.cov(correction=0))

    def _steep_force(self, lr: float) -> Tensor:
        """What the noise's force gains as eigenvalues rise beyond _NEAR, where probes stop.

        There it changes too fast to be held for ten steps, so it is worked out at every step.
        """
        if self._noise is None or self._edge is None:
            return torch.zeros(())
        values, axes = self._edge.eigenpairs()
        whole, probed = (_at(self._noise, lr, edge)(values, 0.5)[0] for edge in (2, _NEAR))
        spread = (whole - probed) * (axes.T @ self._edge_noise @ axes)
        return self._edge.force(axes @ spread @ axes.T)

    def _near_edge(self, objective: Objective, lr: float) -> Edge | None:
        hessian, count = Hessian(objective), 1 if self._vectors is None else self._vectors.shape[1]
        while True:
            pairs = hessian.top(count, start=self._vectors, tol=_EIGENVALUE_TOL)
            near, self._vectors = int((lr * pairs.values > _NEAR).sum()), pairs.vectors
            if not self._steps and lr * pairs.values[0] > _FAR:
                raise ValueError(
                    f"The flows need a start that is about stable, but the rate times the "
                    f"sharpness is {lr * float(pairs.values[0]):.3g}, and the edge is 2. Lower the "
                    "learning rate, or start from a later checkpoint."
                )
            if near > _MOST_AT_EDGE:
                raise ValueError(
                    f"At step {self._steps:,} more than {_MOST_AT_EDGE} eigenvalues are at the "
                    "edge of stability, and a flow follows no more. Lower the learning rate."
                )
            if near < count or count >= objective.dim:
                break
            count *= 2
        self._vectors = pairs.vectors[:, : near + 1]
        return Edge(objective, pairs.values[:near], pairs.vectors[:, :near]) if near else None


def _at(noise: Response, lr: float, edge: float) -> Response:
    return replace(noise, epoch=replace(noise.epoch, lr=lr), edge=edge)
