"""The rightmost eigenvalue of a real matrix that need not be symmetric."""

from collections.abc import Callable

import torch
from torch import Tensor

from sgd_dynamics.linalg.results import Eigenpairs

BASIS, KEPT = 24, 8
# A warm start's own residual can be small while a larger eigenvalue has yet to show.
FEWEST_PRODUCTS = 12


def rightmost(
    product: Callable[[Tensor], Tensor], start: Tensor, tol: float = 1e-3, max_products: int = 300
) -> Eigenpairs:
    """The eigenvalue with the largest real part, by Arnoldi's method with thick restarts.

    `product` multiplies (d, 1) blocks, and `start` is (d,). It stops at a residual of `tol` times
    the eigenvalue. Of a complex pair it returns the real part, and that of the eigenvector.
    """
    # A·basis[:size].T = basis[: size + 1].T·small[: size + 1, :size] holds throughout.
    basis = start.new_zeros(BASIS + 1, len(start))
    small = torch.zeros(BASIS + 1, BASIS, dtype=torch.float64, device="cpu")
    basis[0], size = start / start.norm(), 0
    for products in range(1, max_products + 1):
        image = product(basis[size, :, None])[:, 0]
        length = float(image.norm())
        if not length < torch.inf:
            nan = start.new_full((1,), torch.nan)
            return Eigenpairs(nan, start[:, None], nan, False, products)
        size += 1
        for _ in range(2):
            overlaps = basis[:size] @ image
            image = image - overlaps @ basis[:size]
            small[:size, size - 1] += overlaps.cpu()
        small[size, size - 1] = rest = float(image.norm())
        exhausted = rest <= 10 * torch.finfo(start.dtype).eps * length or size == len(start)

        values, vectors = torch.linalg.eig(small[:size, :size])
        order = values.real.argsort(descending=True, stable=True)
        value, vector = values[order[0]], vectors[:, order[0]]
        residual = rest * float(vector[-1].abs())
        converged = exhausted or (products >= FEWEST_PRODUCTS and residual <= tol * abs(value))
        if converged or products == max_products:
            break
        basis[size] = image / rest
        if size == BASIS:
            size = _restart(basis, small, values[order[:KEPT]], vectors[:, order[:KEPT]])
    direction = vector.real.to(start) @ basis[:size]
    return Eigenpairs(
        values=start.new_tensor([float(value.real)]),
        vectors=(direction / direction.norm())[:, None],
        residuals=start.new_tensor([residual]),
        converged=bool(converged),
        products=products,
    )


def _restart(basis: Tensor, small: Tensor, values: Tensor, vectors: Tensor) -> int:
    """Shrink a full basis in place to the span of these Ritz vectors, and return its size."""
    # LAPACK lists the upper half of a pair first, and its two parts span the pair's plane.
    parts = [vectors.real[:, values.imag >= 0], vectors.imag[:, values.imag > 0]]
    turn = torch.linalg.qr(torch.cat(parts, dim=1)).Q
    size = turn.shape[1]
    square, coupling = turn.T @ small[:BASIS] @ turn, small[BASIS] @ turn
    small.zero_()
    small[:size, :size], small[size, :size] = square, coupling
    basis[:size], basis[size] = turn.T.to(basis) @ basis[:BASIS], basis[BASIS]
    return size
