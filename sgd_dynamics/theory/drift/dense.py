"""Small problems, where the Hessian is a matrix and a mean over the examples is an exact sum."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from sgd_dynamics.objective import Objective
from sgd_dynamics.theory.drift.local_model import require_finite
from sgd_dynamics.theory.fluctuations import Fluctuation, example_blocks, is_plain_mean

# Summing over the examples costs n·d² for each product with the dense Hessian.
_SMALL_WORK = 10**9
DENSE_LIMIT = 4096
_STORED_NUMBERS = 10**8


def sums_exactly(objective: Objective, exact: bool | None) -> bool:
    """Whether to sum over the examples with a dense Hessian: as asked, else if that is cheap."""
    if exact:
        require_dense(objective, "exact=True", DENSE_LIMIT)
    if exact is not None:
        return exact
    cheap = objective.dim <= DENSE_LIMIT and objective.n * objective.dim**2 <= _SMALL_WORK
    return cheap and is_plain_mean(objective)


def require_dense(objective: Objective, what: str, limit: int) -> None:
    """Refuse an objective that is too large for d × d matrices, or has no separate examples."""
    if objective.dim > limit:
        raise ValueError(
            f"{what} builds d × d matrices and takes at most {limit} parameters, not "
            f"{objective.dim}. Select fewer with Objective(parameters=...)."
        )
    if not is_plain_mean(objective):
        raise ValueError(
            f"{what} takes the examples one at a time, but their losses depend on the batch. "
            "Call model.eval() under batch norm, or use a loss that divides by the batch size."
        )


def dense_hessian(objective: Objective) -> Tensor:
    """H, (d, d)."""
    identity = torch.eye(objective.dim, dtype=objective.dtype, device=objective.device)
    hessian = torch.cat([objective.hessian_product(part) for part in identity.split(64, 1)], 1)
    require_finite(hessian)
    return (hessian + hessian.T) / 2


def each_example(objective: Objective, hessian: Tensor) -> Iterator[Fluctuation]:
    """(Δg_z, ΔH_z) for all n examples, a block at a time. `hessian` is the dense H."""
    gradient = objective.gradient()
    for gradients, product in example_blocks(objective):
        yield Fluctuation(gradients - gradient, partial(_centred, product, hessian))


def _centred(product: Callable[[Tensor], Tensor], hessian: Tensor, rows: Tensor) -> Tensor:
    return product(rows) - rows @ hessian


def sandwich(objective: Objective, hessian: Tensor) -> Callable[[Tensor], Tensor]:
    """The map Σ ↦ mean_z ΔH_z Σ ΔH_z on (d, d) matrices. It holds all the ΔH_z, n·d² numbers."""
    if objective.n * objective.dim**2 > _STORED_NUMBERS:
        raise ValueError(
            f"The Hessians of {objective.n} examples in {objective.dim} parameters do not fit: "
            f"n·d² may be at most {_STORED_NUMBERS:.0e}. Use fewer examples or parameters."
        )
    axes = torch.eye(objective.dim).to(hessian)
    parts = [
        torch.stack([block.hessian(axis.expand_as(block.gradient)) for axis in axes], dim=1)
        for block in each_example(objective, hessian)
    ]

    def apply(middle: Tensor) -> Tensor:
        terms = [part.flatten(0, 1).T @ (middle @ part).flatten(0, 1) for part in parts]
        return torch.stack(terms).sum(0) / objective.n

    return apply
