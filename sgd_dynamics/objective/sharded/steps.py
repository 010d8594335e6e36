"""Chooses the precision and the step of a sharded model's differences, and checks the results."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sgd_dynamics.linalg import Eigenpairs
from sgd_dynamics.linalg.differences import DIFFERENCE_TOL, Differences
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.sharded.passes import Passes

# How far an eigenvalue may move with half the step, and how far uᵀHv may be from vᵀHu.
VALUE_TOL, SYMMETRY_TOL = 3e-3, 1e-2


class Stepping:
    """One choice for a whole measurement, made on `sample`. `flaw` is None while all checks hold.

    Single precision serves a smooth model that passes them. Otherwise it is double precision, whose
    steps are so small that they hardly ever cross a kink.
    """

    dtype: torch.dtype
    step: float
    flaw: str | None

    def __init__(self, passes: Passes, sample: Batch) -> None:
        self._passes, self._sample = passes, sample
        self._choose(torch.float64 if passes.traits.kinked else passes.dtype)

    def confirmed(
        self, solve: Callable[[], Eigenpairs], product: Callable[[Tensor], Tensor]
    ) -> Eigenpairs:
        """`solve()`, whose top value must come out again from a product with half the step."""
        pairs, step = solve(), self.step
        value, vector = float(pairs.values[0]), pairs.vectors[:, 0]
        self.step = step / 2
        try:
            error = abs(self._passes.shards.dot(vector, product(vector)) - value)
        finally:
            self.step = step
        if self.flaw or error <= VALUE_TOL * abs(value):
            return pairs
        if self.dtype != torch.float64:
            del pairs, vector
            self._choose(torch.float64)
            return self.confirmed(solve, product)
        self.flaw = _uncertain(error / (abs(value) or 1.0))
        return pairs

    def _choose(self, dtype: torch.dtype) -> None:
        passes, shards = self._passes, self._passes.shards
        gradient = partial(passes.gradient, groups=[self._sample])
        differences = Differences(gradient, passes.theta.to(dtype), shards.norm)
        self.dtype, self.step, self.flaw = dtype, differences.step, None
        if not differences.error <= DIFFERENCE_TOL:
            self.flaw = _uncertain(differences.error)
        else:
            first = differences(differences.centre)
            square = shards.dot(first, first)
            mirrored = shards.dot(differences.centre, differences(first))
            if abs(mirrored - square) > SYMMETRY_TOL * square:
                self.flaw = (
                    "The model or loss stops or alters gradients, as detach() and spectral norm "
                    "do, so no Hessian gives the change in its gradient."
                )
        if self.flaw and dtype != torch.float64:
            del differences
            self._choose(torch.float64)


def _uncertain(error: float) -> str:
    return f"Hessian products are differences of gradients, uncertain by {error:.1%}."
