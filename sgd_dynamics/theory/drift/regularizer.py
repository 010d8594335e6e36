"""The regularizer behind the drift: a weighted trace of the gradient covariance."""

import math
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.curvature import GradientCovariance, Hessian
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.theory import fluctuations
from sgd_dynamics.theory.drift import dense
from sgd_dynamics.theory.drift.kernel import drift_kernel
from sgd_dynamics.theory.drift.local_model import LocalModel
from sgd_dynamics.theory.sgd_epoch import Epoch

_ROUND = 8
_ERF_LIMIT = 256


def weighted_trace(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    drop_last: bool = False,
    eigenvalue: float = 0.0,
    exact: bool | None = None,
    tol: float = 0.01,
    max_probes: int = 256,
    seed: int = 0,
) -> Estimate:
    """tr(S·C) = Σ_j R(eigenvalue, λ_j) C_jj, in the units of the loss.

    Along a direction of that curvature, an epoch at a stationary point takes a step of size
    c/(n − 1) down this trace, with S held fixed. For flat directions S is the paper's S₀, and the
    trace tends to c(k − 1)/(4k) · tr C as cλ → 0. The options are those of `predict_drift`.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last)
    if not math.isfinite(eigenvalue):
        raise ValueError(f"eigenvalue must be finite, not {eigenvalue}")
    with untouched(objective.device):
        objective = epoch.as_trained(objective)
        if dense.sums_exactly(objective, exact):
            return _exact_trace(objective.double(), epoch, eigenvalue)
        hessian = Hessian(objective)
        local = LocalModel.of(hessian, hessian.top(1), epoch.c)
        return sampled_trace(local, epoch, eigenvalue, tol=tol, max_probes=max_probes, seed=seed)


def _exact_trace(objective: Objective, epoch: Epoch, eigenvalue: float) -> Estimate:
    hessian = dense.dense_hessian(objective)
    values, vectors = torch.linalg.eigh(hessian)
    blocks = dense.each_example(objective, hessian)
    variances = sum((block.gradient @ vectors).square().sum(0) for block in blocks) / objective.n
    weights = drift_kernel(eigenvalue, values, lr=epoch.lr, steps=epoch.steps)
    return Estimate(float((weights * variances).sum()))


def sampled_trace(
    local: LocalModel,
    epoch: Epoch,
    eigenvalue: float = 0.0,
    *,
    tol: float,
    max_probes: int,
    seed: int,
) -> Estimate:
    """tr(S·C) as the mean of GᵀSG over probes, with GᵀG, whose mean is tr C, as a control."""
    positive("tol", tol)
    whole_number("max_probes", max_probes, minimum=2)
    objective, unit = local.objective, epoch.c / 4
    kernel = partial(drift_kernel, eigenvalue, lr=epoch.lr, steps=epoch.steps)
    series = epoch.series(lambda values: kernel(values) / unit, local.lower, local.upper, tol)
    probes = fluctuations.sign_probes(objective, seed)

    def draw(count: int) -> Tensor:
        rows = torch.cat([probe.gradient for probe in islice(probes, count)])
        weighted = unit * series.apply(local.product, rows)
        return torch.stack([(rows * weighted).sum(1), rows.square().sum(1)]).double()

    # The control's multiple comes from probes that are then set aside, which avoids a bias.
    weighted, plain = draw(_ROUND)
    slope = float((torch.stack([weighted, plain]).cov()[0, 1] / plain.var()).nan_to_num(0, 0, 0))
    trace = GradientCovariance(objective).trace(tol=tol / 2)
    samples = weighted[:0]
    while True:
        weighted, plain = draw(min(_ROUND, max_probes - len(samples)))
        samples = torch.cat([samples, weighted - slope * (plain - trace.value)])
        mean = Estimate.mean_of(samples)
        precise = len(samples) > _ROUND and mean.stderr <= tol * abs(mean.value)
        if precise or len(samples) == max_probes:
            return Estimate(mean.value, math.hypot(mean.stderr, slope * trace.stderr))


def erf_weight(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    drop_last: bool = False,
    printed: bool = False,
) -> Tensor:
    """S₀ for small cλ and any V = c²/(2n) · mean ΔH_z²: (d, d) in float64, for d ≤ 256.

        S₀ = (c/4) · [2E + (e^(−V) − 1)/V − cH(1 − E)/V],    E = √π erf(√V)/(2√V)

    is the sum of the paper's two series, for k ≫ 1 and matrices that commute; products of those
    that do not are symmetrized. `printed` gives its Eq. 76 instead, which is four times too large
    as V → 0.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last)
    dense.require_dense(objective, "erf_weight", _ERF_LIMIT)
    with untouched(objective.device):
        objective = epoch.as_trained(objective).double()
        hessian = dense.dense_hessian(objective)
        square = dense.sandwich(objective, hessian)(torch.eye(len(hessian)).to(hessian))
    values, vectors = torch.linalg.eigh(epoch.c**2 / (2 * epoch.n) * square)
    terms = _printed_terms if printed else _erf_terms
    constant, linear = ((vectors * term) @ vectors.T for term in terms(values.clamp(min=1e-300)))
    return epoch.c / 4 * (constant - epoch.c * (hessian @ linear + linear @ hessian) / 2)


def _mean_gaussian(v: Tensor) -> Tensor:
    """E = ∫₀¹ exp(−v s²) ds."""
    return math.sqrt(math.pi) / 2 * v.sqrt().erf() / v.sqrt()


def _erf_terms(v: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of 1 and of −cλ in S₀/(c/4)."""
    mean = _mean_gaussian(v)
    # 1 − E cancels for small v.
    linear = torch.where(v < 1e-5, 1 / 3 - v / 10, (1 - mean) / v)
    return 2 * mean + torch.expm1(-v) / v, linear


def _printed_terms(v: Tensor) -> tuple[Tensor, Tensor]:
    outer = 2 * _mean_gaussian(v)
    return outer * (2 + 2 * torch.expm1(-v) / v.sqrt()), outer
