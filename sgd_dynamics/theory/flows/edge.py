"""The oscillation that holds the sharpest eigenvalues at 2/η (central flows; Cohen, Damian et al.).

It has the covariance Σ = U·X·Uᵀ, in the eigenvectors U near the edge. With T_ij = ∇(u_iᵀHu_j), a
move of −τ(g + ½ Σ X_ij T_ij) leaves the room 2I − ηUᵀHU = α + β[X], where

    α_ij = (2 − ηλ_i)δ_ij + τη·T_ij·g,      β[X]_ij = (τη/2) Σ_kl (T_ij·T_kl) X_kl

X is just large enough: X ⪰ 0, α + β[X] ⪰ 0 and ⟨X, α + β[X]⟩ = 0.
"""

import math

import torch
from torch import Tensor

from sgd_dynamics.objective import Objective
from sgd_dynamics.theory.flows.curvature_gradient import curvature_gradients

# An eigenvalue beyond the edge comes back by at most this much of ηλ in one move, since a long
# move would leave the range in which eigenvalues are linear in the weights.
_MOST_RETURN = 0.02
_TOL, _MOST_ITERATIONS = 1e-7, 2000


class Edge:
    """k eigenpairs, (k,) and (d, k), whose UᵀHU is carried along the path to first order.

    Symmetric matrices are held as their lower triangles, scaled so that inner products are kept.
    """

    def __init__(self, objective: Objective, values: Tensor, vectors: Tensor) -> None:
        self.vectors = vectors
        self._rows, self._columns = torch.tril_indices(len(values), len(values))
        self._scale = torch.where(self._rows == self._columns, 1, math.sqrt(2)).double()
        slopes = curvature_gradients(objective, vectors.T, cross=True)
        self._slopes = slopes * self._scale.to(slopes)[:, None]
        self._gram = (self._slopes @ self._slopes.T).cpu().double()
        self._curvature = self._packed(values.cpu().double().diag())
        self._identity = self._packed(torch.eye(len(values), dtype=torch.float64))
        self._x, self._room = torch.zeros_like(self._identity), torch.zeros_like(self._identity)

    @property
    def covariance(self) -> Tensor:
        """The latest X, (k, k) in float64."""
        return self._unpacked(self._x)

    def eigenpairs(self) -> tuple[Tensor, Tensor]:
        """Those of UᵀHU at present, (k,) and (k, k) in float64."""
        return torch.linalg.eigh(self._unpacked(self._curvature))

    def force(self, covariance: Tensor) -> Tensor:
        """½∇⟨H, U·X·Uᵀ⟩, (d,), for X = `covariance`, (k, k)."""
        return self._packed(covariance).to(self._slopes) @ self._slopes / 2

    def hold(self, gradient: Tensor, lr: float, time: float) -> Tensor:
        """`gradient` (d,) plus the oscillation's force, for a move of −`time` times the result."""
        push = (self._slopes @ gradient).cpu().double()
        room = self._floored(2 * self._identity - lr * self._curvature, -_MOST_RETURN)
        self._solve(room + time * lr * push, time * lr / 2 * self._gram)
        self._curvature -= time * (push + self._gram @ self._x / 2)
        return gradient + self.force(self.covariance)

    def _solve(self, alpha: Tensor, beta: Tensor) -> None:
        """Minimize ⟨α, X⟩ + ½⟨X, β[X]⟩ over X ⪰ 0 by alternating directions, from the last X."""
        penalty = float(beta.diagonal().mean())
        if not penalty > 0 or torch.linalg.eigvalsh(self._unpacked(alpha))[0] >= 0:
            self._x = torch.zeros_like(alpha)
            return
        inverse = torch.linalg.inv(beta + penalty * torch.eye(len(beta), dtype=beta.dtype))
        x, room = self._x, self._room
        for _ in range(_MOST_ITERATIONS):
            free = inverse @ (penalty * x + room - alpha) - room / penalty
            x = self._floored(free, 0.0)
            room = penalty * (x - free)
            if (alpha + beta @ x - room).norm() <= _TOL:
                break
        self._x, self._room = x, room

    def _floored(self, packed: Tensor, floor: float) -> Tensor:
        values, vectors = torch.linalg.eigh(self._unpacked(packed))
        return self._packed(vectors * values.clamp(min=floor) @ vectors.T)

    def _packed(self, matrix: Tensor) -> Tensor:
        return matrix[self._rows, self._columns] * self._scale

    def _unpacked(self, packed: Tensor) -> Tensor:
        size = int(self._rows[-1]) + 1
        matrix = packed.new_zeros(size, size)
        matrix[self._rows, self._columns] = matrix[self._columns, self._rows] = packed / self._scale
        return matrix
