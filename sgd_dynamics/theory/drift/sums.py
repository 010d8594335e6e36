"""The two routes to the drift D: an exact sum over the examples, and random probes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.linalg.chebyshev import ChebyshevSeries
from sgd_dynamics.objective import Objective
from sgd_dynamics.theory import fluctuations
from sgd_dynamics.theory.drift import dense
from sgd_dynamics.theory.drift.local_model import LocalModel
from sgd_dynamics.theory.fluctuations import Fluctuation
from sgd_dynamics.theory.sgd_epoch import Epoch
from sgd_dynamics.theory.vector_estimate import Tally, VectorEstimate, controlled, group_count

# The stopping rule looks at the standard error only after each round of this many probes.
_ROUND = 16


@dataclass(frozen=True)
class Found:
    """What either route to D yields."""

    drift: VectorEstimate
    smith: VectorEstimate
    gd_step: Tensor
    series: ChebyshevSeries
    dense_hessian: Tensor | None = None
    probes: int = 0
    caveats: tuple[str, ...] = ()


def exact_drift(objective: Objective, epoch: Epoch) -> Found:
    """D by a sum over the examples of a small float64 objective."""
    hessian = dense.dense_hessian(objective)
    lower, upper = torch.linalg.eigvalsh(hessian)[[0, -1]].tolist()
    series = epoch.series(epoch.gain, lower, upper, tol=1e-10)
    gradient = objective.gradient()
    total = torch.zeros_like(gradient)
    for block in dense.each_example(objective, hessian):
        total += _drifts(epoch, series, lambda rows: rows @ hessian, gradient, block).sum(0)
    smith = epoch.smith_factor * fluctuations.half_trace_gradient(objective)
    return Found(
        drift=VectorEstimate(total[None] / objective.n),
        smith=VectorEstimate(smith[None]),
        gd_step=-epoch.c * series.apply(hessian.matmul, gradient),
        series=series,
        dense_hessian=hessian,
    )


def sampled_drift(
    local: LocalModel, epoch: Epoch, *, tol: float, max_probes: int, seed: int
) -> Found:
    """D from probes of random signs.

    Most of a probe's noise is in its leading term M·G, whose mean takes one exact pass over the
    examples. That makes it a control variate, and leaves only the noise of the terms in cλ.
    """
    positive("tol", tol)
    whole_number("max_probes", max_probes, minimum=2)
    objective, gradient = local.objective, local.gradient()
    series = epoch.series(epoch.gain, local.lower, local.upper, tol=min(tol / 10, 1e-2))
    separate = fluctuations.is_plain_mean(objective)
    known = fluctuations.half_trace_gradient(objective)[None] if separate else None
    probes = fluctuations.sign_probes(objective, seed)
    count = group_count(objective.dim)
    drifts, leading, precise = Tally(count), Tally(count), False
    while drifts.count < max_probes and not precise:
        for probe in islice(probes, min(_ROUND, max_probes - drifts.count)):
            drifts.add(_drifts(epoch, series, local.product, gradient, probe))
            leading.add(probe.hessian(probe.gradient))
        groups = drifts.means()
        drift = VectorEstimate(
            groups if known is None else controlled(groups, leading.means() - known)
        )
        precise = bool(drift.stderr <= tol * drift.value.norm())
    caveats = []
    if not precise:
        caveats.append(f"The standard error is still above tol after {max_probes} probes.")
    if not local.certain:
        caveats.append("The Hessian's extreme eigenvalues, which set the series, did not converge.")
    return Found(
        drift=drift,
        smith=VectorEstimate(epoch.smith_factor * (leading.means() if known is None else known)),
        gd_step=-epoch.c * series.apply(local.product, gradient[None])[0].double(),
        series=series,
        probes=drifts.count,
        caveats=tuple(caveats),
    )


def _drifts(
    epoch: Epoch,
    series: ChebyshevSeries,
    product: Callable[[Tensor], Tensor],
    gradient: Tensor,
    noise: Fluctuation,
) -> Tensor:
    """The m terms, (m, d), whose mean over examples or probes is D.

    On the quadratic with gradient g + εG and Hessian H + εM, GD moves by
    −c · gain(H + εM)(g + εG). D is −1/(n − 1) times the coefficient of ε² in that, so the series
    is applied to the stack of the three coefficients.
    """

    def perturbed(stack: Tensor) -> Tensor:
        result = product(stack.flatten(0, 1)).reshape(stack.shape)
        result[1] += noise.hessian(stack[0])
        result[2] += noise.hessian(stack[1])
        return result

    first = noise.gradient
    stack = torch.stack([gradient.expand_as(first), first, torch.zeros_like(first)])
    return epoch.c / (epoch.n - 1) * series.apply(perturbed, stack)[2]
