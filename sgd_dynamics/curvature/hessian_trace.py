"""tr H as the Fisher matrix's trace, which costs little, plus probes of the small rest."""

import math
from typing import cast

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive
from sgd_dynamics.curvature.fisher_traces import DEFAULT_TOL, fisher_trace
from sgd_dynamics.curvature.hessian_minus_fisher import remainder_draws
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.statistics import student

MIN_FREEDOM = 5  # degrees of freedom behind the rest's standard error
MAX_DRAWS = 1000
MAX_ROUNDS = 64


def hessian_trace(objective: Objective, tol: float | None) -> Estimate | None:
    """Refines whichever of the two parts is less certain, until the sum meets `tol`.

    It is None if that would take more products than the exact trace, which takes d.
    """
    if tol is not None:
        positive("tol", tol)
    draws = remainder_draws(objective, range(1))
    fisher = fisher_trace(objective, fisher=True, tol=tol).total
    if draws is None:
        return fisher
    for _ in range(MAX_ROUNDS):
        (count, chunks), rest = draws.shape, _from_draws(draws)
        total = Estimate(fisher.value + rest.value, math.hypot(fisher.stderr, rest.stderr))
        allowed = (tol or DEFAULT_TOL) * abs(total.value)
        if not total.stderr > allowed or count >= MAX_DRAWS:
            break
        # The first few draws say too little of how many are needed.
        needed = count * (rest.stderr / allowed) ** 2 if allowed else math.inf
        needed /= student(max(chunks * (count - 1), MIN_FREEDOM))
        if rest.stderr == math.inf:
            more = math.ceil(MIN_FREEDOM / chunks)
        elif count * chunks > 2 * MIN_FREEDOM and objective.dim < min(needed, MAX_DRAWS):
            return None  # The exact trace is cheaper.
        elif fisher.stderr > rest.stderr:
            finer = 0.7 * fisher.stderr / (abs(fisher.value) or fisher.stderr)
            fisher = fisher_trace(objective, fisher=True, tol=finer).total
            continue
        else:
            more = math.ceil(count / 4)
        further = cast(Tensor, remainder_draws(objective, range(count, count + more)))
        draws = torch.cat([draws, further])
    return total


def _from_draws(draws: Tensor) -> Estimate:
    """From (draws, chunks) independent parts. With too few, the standard error is infinite."""
    count, chunks = draws.shape
    value = float(draws.sum()) / count
    # One draw has only the spread between chunks to go by, which errs on the large side.
    freedom = chunks - 1 if count == 1 else chunks * (count - 1)
    if freedom < MIN_FREEDOM:
        return Estimate(value, math.inf)
    variance = float(chunks * draws.var() if count == 1 else draws.var(0).sum() / count)
    stderr = math.sqrt(variance * student(freedom))
    # Behind a single hidden layer the probes have no noise at all, only rounding.
    return Estimate(value, max(stderr, 64 * torch.finfo(draws.dtype).eps * abs(value)))
