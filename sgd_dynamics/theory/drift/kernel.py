"""The kernel R that weighs each pair of Hessian eigendirections in the drift of shuffling."""

import math

import torch
from torch import Tensor


def drift_kernel(
    lambda_i: Tensor | float, lambda_j: Tensor | float, *, lr: float, steps: int
) -> Tensor:
    """R = η²/(2c) · Σ_{p+q ≤ k−2} a_i^p a_j^q, with a = 1 − ηλ, k = `steps` and c = ηk.

    The eigenvalues broadcast, and may be equal, zero or negative. The result is a float64 tensor
    in the units of `lr`, with a relative error of about k · 1e-16 and a cost of log k. Where R
    is beyond float64 it is ±inf; `log10_abs_kernel` stays finite there.
    """
    mantissa, radius = _factored_kernel(lambda_i, lambda_j, lr, steps)
    # Two halves, so that the power does not overflow before the product does.
    half = radius ** (max(steps - 2, 0) / 2)
    return torch.where(mantissa == 0, mantissa, mantissa * half * half)


def log10_abs_kernel(
    lambda_i: Tensor | float, lambda_j: Tensor | float, *, lr: float, steps: int
) -> Tensor:
    """log₁₀|R| for the R of `drift_kernel`: finite where R overflows, −inf where it is zero."""
    mantissa, radius = _factored_kernel(lambda_i, lambda_j, lr, steps)
    return mantissa.abs().log10() + max(steps - 2, 0) * radius.log10()


def _factored_kernel(
    lambda_i: Tensor | float, lambda_j: Tensor | float, lr: float, steps: int
) -> tuple[Tensor, Tensor]:
    """(m, ρ) with R = m · ρ^(k−2) and ρ = max(1, |a_i|, |a_j|), so that m cannot overflow."""
    if not (math.isfinite(lr) and lr >= 0):
        raise ValueError(f"lr must be a finite number that is not negative, got {lr}")
    if not (steps >= 1 and float(steps).is_integer()):
        raise ValueError(f"steps counts an epoch's steps: a whole number from 1 on, not {steps}")
    a_i = 1 - lr * torch.as_tensor(lambda_i, dtype=torch.float64)
    a_j = 1 - lr * torch.as_tensor(lambda_j, dtype=torch.float64)
    radius = torch.maximum(a_i.abs(), a_j.abs()).clamp(min=1)
    total = _divided_difference(1 / radius, a_i / radius, a_j / radius, int(steps))
    return lr / (2 * steps) * total, radius


def _divided_difference(x: Tensor, y: Tensor, z: Tensor, power: int) -> Tensor:
    """The second divided difference of t ↦ t^power at x, y and z, which may coincide.

    It is the corner of the power of the bidiagonal matrix with diagonal (x, y, z) and ones above
    it. Square-and-multiply on that matrix's six entries never divides by a difference of nodes.
    """
    xx, yy, zz = x, y, z
    xy, yz, xz = torch.ones_like(x), torch.ones_like(x), torch.zeros_like(x)
    for bit in f"{power:b}"[1:]:
        xz = xz * (xx + zz) + xy * yz
        xy, yz = xy * (xx + yy), yz * (yy + zz)
        xx, yy, zz = xx * xx, yy * yy, zz * zz
        if bit == "1":
            xz = xy + xz * z
            xy, yz = xx + xy * y, yy + yz * z
            xx, yy, zz = xx * x, yy * y, zz * z
    # A diverged model's NaN must show also where the sum is empty or a single 1.
    return xz + 0 * x
