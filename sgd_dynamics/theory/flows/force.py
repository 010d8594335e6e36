"""The force that SGD's noise exerts on its mean path."""

import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.linalg import random_signs
from sgd_dynamics.linalg.krylov import KrylovBasis
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.samplers import WithReplacement
from sgd_dynamics.seeds import torch_generator
from sgd_dynamics.theory.drift.hypotheses import outside_the_theory
from sgd_dynamics.theory.drift.local_model import require_finite
from sgd_dynamics.theory.flows.curvature_gradient import curvature_gradients
from sgd_dynamics.theory.flows.response import Response
from sgd_dynamics.theory.fluctuations import noise_as_weights
from sgd_dynamics.theory.schemes import Scheme, described_scheme
from sgd_dynamics.theory.sgd_epoch import Epoch
from sgd_dynamics.theory.vector_estimate import Tally, VectorEstimate, group_count

HORIZON = 100
# For a few probes, whose own noise is far larger.
PROBE_TOL = 0.1
_CHECK_EVERY, _MOST_PRODUCTS = 4, 128
# This many axes of a probe's Σ get a third derivative each. The rest share one, by random signs.
_OWN_AXES = 2


@dataclass(frozen=True, eq=False)
class NoiseForce(VectorEstimate):
    """f, in the units of the gradient: `value` (d,) in float64 on the CPU, and `stderr`.

    `drift` is the part of f that shuffling adds through the examples' own Hessians. `smooth` says
    that the network has no kinks, and `caveats` names every hypothesis that fails.
    """

    drift: VectorEstimate = field(repr=False)
    smooth: bool
    caveats: tuple[str, ...]
    probes: int

    def __str__(self) -> str:
        head = (
            f"Noise force: length {self.length().value:.3g}, standard error "
            f"{float(self.stderr):.2g}, from {self.probes} probes"
        )
        return "\n".join([head, *(f"  Caveat: {caveat}" for caveat in self.caveats)])


def noise_force(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    horizon: int = HORIZON,
    tol: float = 0.1,
    sampler: Scheme | str = WithReplacement,
    max_probes: int = 4096,
    seed: int = 0,
) -> NoiseForce:
    """The f with which plain SGD's mean path follows θ ← θ − η(g + f), without matrices.

        f = ½ ∇⟨H(θ), Σ⟩ + E[ΔH_B z],   with Σ = E[z zᵀ] held fixed

    z is how far `horizon` steps of the `sampler`'s noise carry the weights on the quadratic model,
    with negative curvature taken as 0. The second term is 0 with replacement. For a shuffle the
    horizon is rounded up to whole epochs (pairs, for flip-flop), and f is the mean over the last.
    Probing stops at `stderr` ≤ `tol`·‖value‖. Warns if the loss is outside the theory.
    """
    epoch = Epoch(objective.n, batch_size, lr)
    scheme = described_scheme(sampler, "The noise force")
    response = Response(scheme, epoch, whole_number("horizon", horizon, minimum=1))
    positive("tol", tol)
    whole_number("max_probes", max_probes, minimum=2)
    objective, groups = epoch.as_trained(objective), group_count(objective.dim)
    forces, drifts, generator = Tally(groups), Tally(groups), torch_generator(seed)
    precise, converged, sharpness = False, True, 0.0
    while forces.count < max_probes and not precise:
        for _ in range(min(groups, max_probes - forces.count)):
            probe = probe_force(objective, response, generator, tol / 4)
            require_finite(probe.force)
            forces.add(probe.force[None].cpu())
            drifts.add(probe.drift[None].cpu())
            converged, sharpness = converged and probe.converged, max(sharpness, probe.sharpness)
        found = VectorEstimate(forces.means())
        precise = bool(found.stderr <= tol * found.value.norm())
    caveats = outside_the_theory(objective)
    for reason in caveats:
        warnings.warn(reason, stacklevel=2)
    if not precise:
        caveats.append(f"The standard error is still above tol after {max_probes} probes.")
    if not converged:
        caveats.append(f"A probe had not settled after {_MOST_PRODUCTS} Hessian products.")
    if lr * sharpness > 2:
        caveats.append(
            f"ηλ₁ = {lr * sharpness:.3g} is above 2, so the weights also oscillate without noise. "
            "The force of that oscillation is left out."
        )
    drift = VectorEstimate(drifts.means())
    return NoiseForce(found.groups, drift, not objective.kinks, tuple(caveats), forces.count)


class Probe(NamedTuple):
    """One sample of f and of its drift, (d,) each. `sharpness` is λ₁, seen from below."""

    force: Tensor
    drift: Tensor
    sharpness: float
    converged: bool


def probe_force(
    objective: Objective, response: Response, generator: torch.Generator, tol: float
) -> Probe:
    """A sample of f from one vector ξ with covariance C. `generator` is on the CPU.

    Σ is the mean of K(λ_i, λ_j)·ξ_i·ξ_j in the eigenbasis of H, for the scheme's kernel K. Lanczos
    iteration from ξ gives that matrix, and goes on until it changes by less than `tol`, relative.
    """
    signs = random_signs((objective.n + _MOST_PRODUCTS,), torch.empty(0), generator).double()
    weights = noise_as_weights(signs[: objective.n]).to(objective.dtype)
    offset = float(torch.rand((), generator=generator))
    with untouched(objective.device):
        noise = objective.gradient(weights)
        basis = KrylovBasis(Hessian(objective), min(_MOST_PRODUCTS, objective.dim) + 1)
        length = float(basis.add(noise.clone())[0])
        spread, lead, sharpness, converged = _settled(basis, response, offset, tol)
        if not (length > 0 and spread.isfinite().all()):
            nothing = noise * (np.nan if length else 0)
            return Probe(nothing, nothing, sharpness, True)
        variances, axes = torch.linalg.eigh(spread)
        axes = (axes * variances.clamp(min=0).sqrt()).flip(1)
        rest = axes[:, _OWN_AXES:] @ signs[objective.n :][: len(axes)][_OWN_AXES:]
        axes = length * torch.column_stack([axes[:, :_OWN_AXES], rest])
        force = curvature_gradients(objective, basis.combine(axes.numpy())).sum(0) / 2
        drift = torch.zeros_like(force)
        if lead.any():
            (ahead,) = basis.combine(length * lead[:, None].numpy())
            drift = objective.hessian_product(ahead, weights)
    return Probe(force + drift, drift, sharpness, converged)


def _settled(
    basis: KrylovBasis, response: Response, offset: float, tol: float
) -> tuple[Tensor, Tensor, float, bool]:
    """E[z zᵀ] and E[z ξ] in the basis, for a ξ of length 1; the top Ritz value; and convergence."""
    spread, lead, sharpness = torch.full((1, 1), np.nan, dtype=torch.float64), torch.zeros(1), 0.0
    while basis.applied < min(basis.size, _MOST_PRODUCTS):
        basis.apply(np.ones(1))
        if not np.isfinite(basis.images).all():
            return spread * np.nan, lead, np.nan, False
        if basis.applied % _CHECK_EVERY and basis.applied < basis.size:
            continue
        ritz, earlier = basis.ritz(), spread
        kernel, correlation = response(torch.from_numpy(ritz.values), offset)
        parts = torch.from_numpy(ritz.vectors * ritz.vectors[0])
        spread, lead, sharpness = parts @ kernel @ parts.T, parts @ correlation, ritz.values[0]
        change = spread.clone()
        change[: len(earlier), : len(earlier)] -= earlier
        if change.norm() <= tol * spread.norm():
            return spread, lead, sharpness, True
    return spread, lead, sharpness, basis.applied == basis.size
