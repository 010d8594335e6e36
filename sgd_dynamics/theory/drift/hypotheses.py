"""What the theory of the drift assumes, and plain words for each assumption that fails."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from sgd_dynamics.linalg import Estimate, FunctionOperator, top_eigenpairs
from sgd_dynamics.objective import Objective
from sgd_dynamics.theory import fluctuations
from sgd_dynamics.theory.drift import dense
from sgd_dynamics.theory.fluctuations import Fluctuation
from sgd_dynamics.theory.sgd_epoch import Epoch

SMALL = 0.1
_PROBES_FOR_DIRECTION, _PROBES_FOR_VALUE = 8, 16
_ITERATIONS = 6


def outside_the_theory(objective: Objective) -> list[str]:
    """The reasons, if any, why the theory does not describe this loss at any rate."""
    reasons = []
    if objective.kinks:
        reasons.append(
            f"The network is not smooth ({', '.join(sorted(objective.kinks))}), so it is outside "
            "the theory: autograd's Hessian does not see the kinks. Use measure_drift."
        )
    if objective.flaw:
        reasons.append(objective.flaw)
    if objective.noisy:
        reasons.append("The model or loss draws noise of its own, which the theory leaves out.")
    elif not fluctuations.is_plain_mean(objective):
        reasons.append(
            "An example's loss depends on its batch (batch norm in training mode, class weights "
            "or ignored targets?), which is outside the theory: a step is then biased in any "
            "order. Use measure_drift."
        )
    return reasons


def not_small(
    epoch: Epoch, lowest: float, sharpness: float, locality: float, variance: float
) -> list[str]:
    """A sentence for each quantity that is too large. H spans `lowest` to `sharpness`."""
    doubts = []
    if locality > SMALL:
        doubts.append(f"c‖g‖ = {locality:.2g} is not small: the epoch may leave the quadratic.")
    if variance > SMALL:
        doubts.append(f"‖c²/(2n)·mean ΔH²‖ = {variance:.2g} is not small: higher powers count.")
    if epoch.lr * sharpness > 2:
        doubts.append(f"ηλ₁ = {epoch.lr * sharpness:.3g} is above 2: GD itself is unstable.")
    if epoch.c * lowest < -1:
        doubts.append(
            f"cλ reaches {epoch.c * lowest:.2g}: the quadratic model grows exponentially along "
            "negative curvature, which a network soon stops doing."
        )
    if epoch.c * sharpness > 1:
        doubts.append(
            f"cλ₁ = {epoch.c * sharpness:.2g} is above 1, where third derivatives, which the "
            "theory leaves out, begin to count in a network."
        )
    return doubts


def hessian_variance(
    objective: Objective, epoch: Epoch, dense_hessian: Tensor | None, seed: int
) -> Estimate:
    """The spectral norm of c²/(2n) · mean_z ΔH_z², to 1% if the dense Hessian is given.

    Otherwise a few probes choose a direction and fresh ones measure along it. That estimates a
    lower bound; the probes' own top eigenvalue would be too high.
    """
    scale = epoch.c**2 / (2 * epoch.n)
    if dense_hessian is not None:
        # The examples' graphs are built anew for each product: together they may not fit.
        examples = partial(dense.each_example, objective, dense_hessian)
        pairs = top_eigenpairs(_mean_square(objective, examples), 1, tol=1e-2)
        return Estimate(scale * float(pairs.values[0]))
    probes = fluctuations.sign_probes(objective, seed)
    first = list(islice(probes, _PROBES_FOR_DIRECTION))
    operator = _mean_square(objective, lambda: first)
    direction = top_eigenpairs(operator, 1, tol=0.1, max_products=_ITERATIONS).vectors.T
    images = (probe.hessian(direction) for probe in islice(probes, _PROBES_FOR_VALUE))
    return Estimate.mean_of(scale * torch.stack([image.square().sum() for image in images]))


def _mean_square(
    objective: Objective, parts: Callable[[], Iterable[Fluctuation]]
) -> FunctionOperator:
    """The operator mean M² over the fluctuations that `parts` gives."""

    def product(block: Tensor) -> Tensor:
        total, count = torch.zeros_like(block), 0
        for part in parts():
            count += len(part.gradient)
            for column, vector in enumerate(block.T):
                rows = vector.expand_as(part.gradient)
                total[:, column] += part.hessian(part.hessian(rows)).sum(0)
        return total / count

    return FunctionOperator(product, objective.dim, objective.theta)
