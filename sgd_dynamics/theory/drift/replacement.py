"""The variance and the bias of sampling with replacement (Beneventano, Proposition 10)."""

from functools import partial

import torch
from torch import Tensor
from torch.func import grad

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.theory.drift import dense
from sgd_dynamics.theory.mapping import mapped
from sgd_dynamics.theory.replicas import blocks
from sgd_dynamics.theory.sgd_epoch import Epoch
from sgd_dynamics.theory.vector_estimate import Tally, VectorEstimate, group_count

_COVARIANCE_LIMIT = 256


def replacement_covariance(
    objective: Objective, *, lr: float, batch_size: int, steps: int
) -> Tensor:
    """The covariance of the weights after `steps` steps with replacement from a stationary point.

    Σ ← AΣA + (η²/b)(C + mean_z ΔH_z Σ ΔH_z), from zero; (d, d) in float64, for d ≤ 256. It has no
    limit where noise meets a curvature λ ≤ 0, hence the number of steps.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last=True)
    whole_number("steps", steps, minimum=0)
    dense.require_dense(objective, "replacement_covariance", _COVARIANCE_LIMIT)
    with untouched(objective.device):
        objective = epoch.as_trained(objective).double()
        hessian = dense.dense_hessian(objective)
        sandwich = dense.sandwich(objective, hessian)
        rows = torch.cat([part.gradient for part in dense.each_example(objective, hessian)])
    noise = rows.T @ rows / objective.n
    decay = torch.eye(objective.dim).to(hessian) - lr * hessian
    covariance = torch.zeros_like(hessian)
    for _ in range(steps):
        added = lr**2 / batch_size * (noise + sandwich(covariance))
        covariance = decay @ covariance @ decay + added
    return covariance


def replacement_bias(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    steps: int,
    replicas: int = 256,
    seed: int = 0,
) -> VectorEstimate:
    """The mean move after `steps` steps with replacement from a stationary point, in float64.

    μ ← Aμ − (η/2) ∇⟨H(θ), Σ⟩ with the Σ of `replacement_covariance`, held fixed in the gradient.
    It needs no matrix: each of the `replicas` runs x ← x − η(Δg_B + H_B x), whose covariance is
    Σ, and takes the third derivative along x on the next batch. Elsewhere than at a stationary
    point it leaves out GD's own motion, which is fair while η·steps·‖g‖ is small.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last=True)
    whole_number("steps", steps, minimum=0)
    whole_number("replicas", replicas, minimum=2)
    generator, biases = torch.Generator().manual_seed(seed), Tally(group_count(objective.dim))
    with untouched(objective.device):
        objective = epoch.as_trained(objective).double()
        gradient, forces = objective.gradient(), mapped(objective, partial(_forces, objective))
        # A third derivative keeps about four times the tensors of a first.
        for size in blocks(objective, batch_size, replicas, copies=4):
            x, bias = gradient.new_zeros(2, size, objective.dim)
            for _ in range(steps):
                indices = torch.randint(objective.n, (size, batch_size), generator=generator)
                first, second = forces(x, bias, indices.to(objective.device)).unbind(1)
                x, bias = x - lr * (first - gradient), bias - lr * second
            biases.add(bias)
    return VectorEstimate(biases.means())


def _forces(objective: Objective, x: Tensor, bias: Tensor, indices: Tensor) -> Tensor:
    """g_B + H_B x and H_B μ + ½∇³L_B[x, x], (2, d)."""

    def slope(theta: Tensor) -> tuple[Tensor, Tensor]:
        gradient = grad(objective.batch_loss)(theta, indices)
        return gradient @ x, gradient

    def potential(theta: Tensor) -> tuple[Tensor, Tensor]:
        product, gradient = grad(slope, has_aux=True)(theta)
        return gradient @ bias + product @ x / 2, gradient + product

    second, first = grad(potential, has_aux=True)(objective.theta)
    return torch.stack([first, second])
