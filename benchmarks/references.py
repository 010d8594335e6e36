"""Tight reference eigenvalues, and the cheapest settings at which each peer still reaches them.

Both come from plain Lanczos runs. Every Krylov method acts on the run's tridiagonal matrix just as
it does on the full one, so many settings can be tried at no cost. This gives the peers hindsight
that a user would not have.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

K, TOLERANCE = 5, 1e-3
STEPS = 48


class Problem(NamedTuple):
    start: Tensor
    tridiagonal: Tensor
    truth: Tensor

    def error(self, values: object) -> float:
        found = torch.as_tensor(values).cpu().double().sort(descending=True).values[:K]
        return float((found / self.truth.cpu() - 1).abs().max())


def lanczos_steps(matrix: object, start: Tensor) -> Iterator[tuple[Tensor, float, Tensor]]:
    """After each product: the tridiagonal matrix, the residual's length and the basis as rows."""
    basis = [start / start.norm()]
    tridiagonal = torch.zeros(STEPS + 1, STEPS + 1, dtype=torch.float64)
    for step in range(STEPS):
        product, rows = matrix @ basis[-1], torch.stack(basis)
        tridiagonal[step, step] = float(product @ basis[-1])
        for _ in range(2):
            product -= rows.T @ (rows @ product)
        length = float(product.square().sum().sqrt())
        tridiagonal[step, step + 1] = tridiagonal[step + 1, step] = length
        basis.append(product / length)
        yield tridiagonal[: step + 1, : step + 1].clone(), length, rows


def lanczos(
    matrix: object, start: Tensor, residual: float = 1e-4, k: int = K
) -> tuple[Tensor, Tensor, Tensor]:
    """The tridiagonal matrix and its top pairs, once residuals are that share of the values."""
    for tridiagonal, length, rows in lanczos_steps(matrix, start):
        values, vectors = (part[..., -k:].flip(-1) for part in torch.linalg.eigh(tridiagonal))
        if len(rows) >= k + 5 and (length * vectors[-1].abs() <= residual * values).all():
            return tridiagonal, values, rows.T @ vectors.to(rows)
    raise RuntimeError(f"The reference has not converged in {STEPS} steps. Raise STEPS.")


def arpack(operator: LinearOperator, start: np.ndarray, settings: dict) -> np.ndarray:
    return eigsh(operator, K, which="LA", v0=start, **settings)[0]


def best_arpack_settings(problems: list[Problem]) -> dict:
    def products(settings: dict) -> float:
        total = 0
        for problem in problems:
            calls = []

            def multiply(v: np.ndarray, problem: Problem = problem, calls: list = calls) -> Tensor:
                calls.append(v)
                return problem.tridiagonal.cpu().numpy() @ v

            size = len(problem.tridiagonal)
            operator = LinearOperator((size, size), multiply, dtype=float)
            try:
                if problem.error(arpack(operator, np.eye(size)[0], settings)) > TOLERANCE:
                    return np.inf
            except ArpackNoConvergence:
                return np.inf
            total += len(calls)
        return total

    sizes = min(len(problem.tridiagonal) for problem in problems)
    grid = itertools.product((1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1), range(8, sizes, 2))
    return min(({"tol": tol, "ncv": ncv} for tol, ncv in grid), key=products)


def fewest_lanczos_steps(problems: list[Problem]) -> int:
    def enough(steps: int) -> bool:
        values = (torch.linalg.eigvalsh(p.tridiagonal[:steps, :steps]) for p in problems)
        return all(p.error(v) <= TOLERANCE for p, v in zip(problems, values, strict=True))

    return next(filter(enough, range(K, STEPS + 1)))
