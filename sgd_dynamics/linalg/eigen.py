"""The one eigensolver: Lanczos iteration, then a search for what it cannot have seen.

A Krylov space grown from one vector holds one copy of a repeated eigenvalue, and one grown from a
warm start may lack an eigenvalue that rose since. So once the top k have converged, a fresh random
vector z joins the basis, and the solver works on (σ − A)y = z in the rest of the space, with σ just
above the k-th value. An eigenvalue beyond σ would keep z's part along it, about ‖z‖/√d, in the
residual. Either that falls far lower, or the eigenvalue appears and the search starts again.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.linalg import norm
from torch import Tensor

from sgd_dynamics.linalg.krylov import Array, KrylovBasis, Ritz
from sgd_dynamics.linalg.operator import Operator
from sgd_dynamics.linalg.replay import replayed
from sgd_dynamics.linalg.results import Eigenpairs
from sgd_dynamics.linalg.shards import WHOLE, Shards

# An eigenvalue escapes the search only if z's part along it is this share of its usual size.
SEARCH_DEPTH = 1e-3
BASIS_BYTES = 4 * 2**30


def top_eigenpairs(
    operator: Operator,
    k: int,
    *,
    start: Eigenpairs | Tensor | None = None,
    tol: float = 1e-3,
    vector_tol: float | Sequence[float] | None = None,
    max_products: int | None = None,
    search: bool = True,
    min_products: int | None = None,
    shards: Shards = WHOLE,
) -> Eigenpairs:
    """The k largest eigenvalues with sign, each as often as it occurs.

    Each value is within `tol` of the truth, relative, or within rounding of the largest one.
    `vector_tol` bounds the vectors' angles in radians: one number for all k, or one for each of
    the leading ones. A k above the dimension gives all eigenpairs, and a matrix that is not finite
    gives NaN. After `max_products` (default 500 + 20k) the result is marked as not converged.
    Without `search`, it only takes `min_products` (default 2k + 4), and may miss an eigenvalue.
    With `shards`, all ranks solve together, and each holds only its part of every vector.
    """
    if k < 1 or not tol > 0:
        raise ValueError(f"k and tol must be positive, but k={k} and tol={tol}.")
    dim = shards.entries or operator.dim
    k = min(k, dim)
    max_products = max(k, 500 + 20 * k if max_products is None else max_products)
    angles = np.full(k, math.inf)
    if vector_tol is not None:
        given = list(vector_tol)[:k] if isinstance(vector_tol, Sequence) else [vector_tol] * k
        angles[: len(given)] = given
    affordable = BASIS_BYTES * shards.count // (dim * operator.dtype.itemsize)
    capacity = max(k + 7 + k * search, min(4 * k + 64, affordable))
    products = nullcontext(operator) if shards.entries else replayed(operator)
    with torch.no_grad(), np.errstate(all="ignore"), products as operator:
        basis = KrylovBasis(operator, min(capacity, dim + 2), shards)
        fewest = None if search else min_products or 2 * k + 4
        return _Solve(basis, k, tol, angles, fewest).run(start, max_products)


class _Solve:
    """It takes the `fewest` products in place of the search, if that number is given."""

    def __init__(
        self, basis: KrylovBasis, k: int, tol: float, angles: Array, fewest: int | None
    ) -> None:
        self.fewest = fewest
        self.basis, self.k, self.tol, self.angles = basis, k, tol, angles
        self.generator = torch.Generator(basis.rows.device)
        self._seed(0)
        self.searched_above: Array | None = None  # the values when z was drawn

    def run(self, start: Eigenpairs | Tensor | None, max_products: int) -> Eigenpairs:
        basis = self.basis
        if start is not None:
            self._warm_up(start)
        while True:
            if basis.applied < self.k:
                if basis.applied == basis.size:
                    basis.add(self._random_vector())
                direction = np.ones(basis.size - basis.applied)
            else:
                ritz = basis.ritz()
                wanted = self._next_direction(ritz)
                if wanted is None or basis.products >= max_products:
                    return self._result(ritz, converged=wanted is None)
                direction = wanted
                if basis.size + 2 > len(basis.rows):
                    if basis.size - basis.applied + self.k + 3 > len(basis.rows):
                        return self._result(ritz, converged=False)
                    self._restart()
            basis.apply(direction)
            if not np.isfinite(basis.images[:, basis.applied - 1]).all():
                nan = basis.rows.new_full((basis.operator.dim, self.k), math.nan)
                return Eigenpairs(nan[0].clone(), nan, nan[0].clone(), False, basis.products)

    def _warm_up(self, start: Eigenpairs | Tensor) -> None:
        vectors = start.vectors if isinstance(start, Eigenpairs) else start
        if len(vectors) != self.basis.operator.dim:
            raise ValueError(
                f"The start has vectors of length {len(vectors)}, but the matrix has dimension "
                f"{self.basis.operator.dim}. Start from eigenpairs over the same parameters."
            )
        vectors = vectors.reshape(len(vectors), -1).to(self.basis.rows)
        mixture = vectors @ vectors.new_ones(vectors.shape[1])
        if self.basis.shards.total(mixture.sum()).isfinite():
            # The start was grown from earlier random vectors, so the search must not repeat them.
            self._seed(self.k + int(mixture[: 2**16].abs().argmax()))
            self.basis.add(mixture)

    def _seed(self, seed: int) -> None:
        self.generator.manual_seed(seed + 2**17 * self.basis.shards.index)

    def _random_vector(self) -> Tensor:
        """Entries of mean 0 and variance 1."""
        vector = torch.empty_like(self.basis.rows[0])
        return vector.uniform_(-(3**0.5), 3**0.5, generator=self.generator)

    def _allowance(self, ritz: Ritz) -> Array:
        """The error allowed to each of the top k values."""
        rounding = 16 * torch.finfo(self.basis.rows.dtype).eps * abs(ritz.values).max()
        return np.maximum(self.tol * abs(ritz.values[: self.k]), max(rounding, 1e-300))

    def _next_direction(self, ritz: Ritz) -> Array | None:
        """The combination of pending rows to multiply next, or None when all is done."""
        basis, k = self.basis, self.k
        if basis.applied == basis.dim:
            return None
        allowance = self._allowance(ritz)
        excess = norm(ritz.residuals[:, :k], axis=0) / self._allowed_residuals(ritz, allowance)
        if excess.max() > 1:
            return ritz.residuals[:, int(excess.argmax())]
        if self.fewest:
            # An eigenvalue with a small part in the start shows soon after the others settle.
            more = basis.products < self.fewest and basis.applied < basis.size
            return np.eye(basis.size - basis.applied)[-1] if more else None
        values = ritz.values[:k]
        if self.searched_above is None or (values > self.searched_above + allowance).any():
            self.searched_above = values
            basis.marked = basis.add(self._random_vector())
            top = ritz.vectors[:, :k]
            basis.marked[: basis.applied] -= top @ (basis.marked[: basis.applied] @ top)
            ritz = basis.ritz()
        residual = self._search_residual(ritz)
        return residual if norm(residual) > SEARCH_DEPTH else None

    def _allowed_residuals(self, ritz: Ritz, allowance: Array) -> Array:
        """A value errs by at most its residual r, and by r²/gap; its vector by r/gap."""
        k = self.k
        if len(ritz.values) == k:
            return allowance
        # The search cannot end without finding the next eigenvalue, unless that lies far below.
        gaps = ritz.values[:k] - ritz.values[k]
        # Half the allowance is held back, since the gap is itself an estimate.
        for_values = np.maximum(allowance, np.sqrt(allowance / 2 * gaps))
        # Within the allowance of each other, eigenvalues have no vectors of their own.
        for_vectors = self.angles * np.maximum(gaps, allowance)
        return np.minimum(for_values, for_vectors)

    def _search_residual(self, ritz: Ritz) -> Array:
        """The Galerkin residual of (σ − A)y = z among the values below σ, in the pending rows."""
        basis, last, margin = self.basis, ritz.values[self.k - 1], self._allowance(ritz)[-1]
        # The k-th vector stays in: over a flat spectrum it may be what hides a larger eigenvalue.
        shift, k = last + margin, int((ritz.values > last + margin / 2).sum())
        overlaps = basis.marked[: basis.applied] @ ritz.vectors[:, k:]
        solution = overlaps / (shift - ritz.values[k:])
        return basis.marked[basis.applied : basis.size] + ritz.residuals[:, k:] @ solution

    def _restart(self) -> None:
        basis = self.basis
        pending = basis.size - basis.applied
        ritz = basis.ritz()
        # The search carries on from its residual.
        residual = self._search_residual(ritz)
        basis.marked[:] = 0
        basis.marked[basis.applied : basis.size] = residual
        room = len(basis.rows) - pending - 3
        basis.shrink(ritz, min(room, (self.k + basis.applied) // 2))

    def _result(self, ritz: Ritz, converged: bool) -> Eigenpairs:
        basis, k = self.basis, self.k
        return Eigenpairs(
            values=basis.tensor(ritz.values[:k]),
            vectors=basis.combine(ritz.vectors[:, :k]).T,
            residuals=basis.tensor(norm(ritz.residuals[:, :k], axis=0)),
            converged=converged,
            products=basis.products,
        )
