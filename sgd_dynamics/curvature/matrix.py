"""What every curvature matrix can do, given its product."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.curvature.density import Density
from sgd_dynamics.curvature.fisher_traces import DEFAULT_TOL
from sgd_dynamics.linalg import (
    Eigenpairs,
    Estimate,
    Estimates,
    lanczos_quadrature,
    random_signs,
    sample_mean,
    stochastic_trace,
    top_eigenpairs,
)
from sgd_dynamics.linalg.dense import DENSE_DIM, exact_diagonal
from sgd_dynamics.objective import Objective, untouched

# A diagonal (d,), or a function from a seed to an unbiased draw of it.
DiagonalSource = Tensor | Callable[[int], Tensor]


class Matrix(ABC):
    """A symmetric d × d matrix of an objective. Matrices of one objective share their work."""

    def __init__(self, objective: Objective) -> None:
        if not isinstance(objective, Objective):
            raise TypeError(
                f"{type(self).__name__} takes an Objective(model, loss_fn, data), "
                f"not a {type(objective).__name__}."
            )
        self.objective = objective

    @property
    def dim(self) -> int:
        return self.objective.dim

    @property
    def shape(self) -> tuple[int, int]:
        return self.dim, self.dim

    @property
    def dtype(self) -> torch.dtype:
        return self.objective.dtype

    @property
    def device(self) -> torch.device:
        return self.objective.device

    @abstractmethod
    def __matmul__(self, v: Tensor) -> Tensor:
        """The product with v of shape (d,) or (d, m)."""

    def top(
        self,
        k: int = 1,
        start: Eigenpairs | Tensor | None = None,
        *,
        tol: float = 1e-3,
        vector_tol: float | Sequence[float] | None = None,
        max_products: int | None = None,
        search: bool = True,
        min_products: int | None = None,
    ) -> Eigenpairs:
        """The k largest eigenvalues, with sign and multiplicity; see `top_eigenpairs`."""
        options = {"tol": tol, "vector_tol": vector_tol, "max_products": max_products}
        with untouched(self.device):
            solve = partial(
                self._top, k, start, search=search, min_products=min_products, **options
            )
            pairs = self.objective.confirmed(solve, self.__matmul__)
        return pairs if self._trusted() else replace(pairs, converged=False)

    @property
    def flaw(self) -> str | None:
        """Why no result from this matrix can be trusted, or None."""
        return None

    def _trusted(self) -> bool:
        if self.flaw:
            warnings.warn(self.flaw, RuntimeWarning, stacklevel=3)
        return not self.flaw

    def _top(self, k: int, start: Eigenpairs | Tensor | None, **options: Any) -> Eigenpairs:
        return top_eigenpairs(self, k, start=start, shards=self.objective.shards, **options)

    def bottom(
        self,
        k: int = 1,
        start: Eigenpairs | Tensor | None = None,
        *,
        tol: float = 1e-3,
        vector_tol: float | Sequence[float] | None = None,
        max_products: int | None = None,
    ) -> Eigenpairs:
        """The k smallest eigenvalues, most negative first."""
        pairs = _Negated(self).top(
            k, start, tol=tol, vector_tol=vector_tol, max_products=max_products
        )
        return replace(pairs, values=-pairs.values)

    def trace(self, tol: float | None = None) -> Estimate:
        """Exact where that is cheap, else with a standard error of at most 1% of the value.

        With `tol`, sampling to that relative standard error is preferred where it is cheaper.
        """
        with untouched(self.device):
            return stochastic_trace(self, DEFAULT_TOL if tol is None else tol)

    def density(
        self, resolution: float = 0.01, *, probes: int = 1, max_steps: int = 400, seed: int = 0
    ) -> Density:
        """The distribution of the eigenvalues; see `lanczos_quadrature`."""
        with untouched(self.device):
            found = lanczos_quadrature(
                self, resolution=resolution, probes=probes, max_steps=max_steps, seed=seed
            )
        return Density(**vars(found if self._trusted() else replace(found, converged=False)))

    def diagonal(self, tol: float = 0.1, max_draws: int = 256) -> Estimates:
        """The diagonal (d,): exact where that is cheap, else until ‖stderr‖ ≤ tol·‖value‖."""
        return self._from_diagonal(lambda diagonal: diagonal, tol, max_draws)

    def block_traces(
        self, blocks: Sequence[Sequence[slice]], tol: float = 0.02, max_draws: int = 256
    ) -> Estimates:
        """The diagonal's sum over each block's slices, (blocks,), with `diagonal`'s options."""

        def sums(diagonal: Tensor) -> Tensor:
            parts = ([diagonal[part].sum() for part in block] for block in blocks)
            return torch.stack([torch.stack(block).sum() for block in parts])

        return self._from_diagonal(sums, tol, max_draws)

    def _from_diagonal(
        self, linear: Callable[[Tensor], Tensor], tol: float, max_draws: int
    ) -> Estimates:
        self._trusted()
        with untouched(self.device):
            source = exact_diagonal(self) if self.dim <= DENSE_DIM else self._diagonal_source()
            if isinstance(source, Tensor):
                return Estimates.exact(linear(source))
            return sample_mean(lambda seed: linear(source(seed)), tol, max_draws)

    def _diagonal_source(self) -> DiagonalSource:
        like = self.objective.theta

        def probe(seed: int) -> Tensor:
            signs = random_signs((self.dim,), like, torch.Generator(self.device).manual_seed(seed))
            return signs * (self @ signs)

        return probe

    def scaled(self, scale: Tensor, shift: Tensor | None = None) -> "Matrix":
        """diag(scale) (M + diag(shift)) diag(scale), for vectors of shape (d,)."""
        return _Scaled(self, scale, shift)


class _Derived(Matrix):
    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.objective)
        self.matrix = matrix

    @property
    def flaw(self) -> str | None:
        return self.matrix.flaw


class _Negated(_Derived):
    def __matmul__(self, v: Tensor) -> Tensor:
        return (self.matrix @ v).neg_()


class _Scaled(_Derived):
    def __init__(self, matrix: Matrix, scale: Tensor, shift: Tensor | None) -> None:
        super().__init__(matrix)
        self.scale, self.shift = scale, shift

    def __matmul__(self, v: Tensor) -> Tensor:
        shape = (-1, *[1] * (v.dim() - 1))
        scale = self.scale.to(v).view(shape)
        scaled = scale * v
        product = self.matrix @ scaled
        if self.shift is not None:
            product.addcmul_(self.shift.to(v).view(shape), scaled)
        return product.mul_(scale)
