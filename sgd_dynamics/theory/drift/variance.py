"""The noise that shuffling leaves: inside an epoch (Lemma 14), and at its end in the long run."""

import math

import torch

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.curvature import GradientCovariance
from sgd_dynamics.objective import Objective
from sgd_dynamics.samplers import (
    FlipFlopRandomReshuffle,
    FlipFlopSingleShuffle,
    RandomReshuffle,
    SingleShuffle,
    WithReplacement,
)
from sgd_dynamics.theory.schemes import Scheme, uniform_scheme
from sgd_dynamics.theory.sgd_epoch import Epoch

# The stationary error for b = 1 and ηλn ≪ 1 is s² · constant · η^p · λ^(p−2) · n^(p−1).
LEADING_TERMS: dict[Scheme, tuple[float, int]] = {
    WithReplacement: (1 / 2, 1),
    SingleShuffle: (1 / 12, 2),
    RandomReshuffle: (1 / 24, 3),
    FlipFlopSingleShuffle: (1 / 45, 4),
    FlipFlopRandomReshuffle: (1 / 45, 5),
}


def partial_sum_factor(
    n: int, *, batch_size: int, batches: int, replacement: bool = False
) -> float:
    """The sum of h = `batches` batch gradients of one epoch has covariance C times this.

    It is h(n − hb)/(b(n − 1)), which is back at 0 when the epoch ends, or h/b with replacement.
    """
    whole_number("n", n, minimum=2)
    used = whole_number("batches", batches, 0) * whole_number("batch_size", batch_size, 1)
    if replacement:
        return batches / batch_size
    if used > n:
        raise ValueError(f"An epoch of {n} examples holds no {batches} batches of {batch_size}")
    return batches * (n - used) / (batch_size * (n - 1))


def partial_sum_covariance(
    objective: Objective, *, batch_size: int, batches: int, replacement: bool = False
) -> GradientCovariance:
    """That covariance at the objective's weights, as a matrix with `@`, `top` and `trace`."""
    n = objective.n
    factor = partial_sum_factor(n, batch_size=batch_size, batches=batches, replacement=replacement)
    share = batch_size / n if objective.reduction == "sum" else 1
    return GradientCovariance(objective.rescaled(share * math.sqrt(factor)))


def stationary_error(
    sampler: Scheme | str,
    *,
    lr: float,
    curvature: float,
    n: int,
    variance: float = 1.0,
    batch_size: int = 1,
    leading: bool = False,
) -> float:
    """The long-run mean squared error at the end of an epoch (of a pair, for flip-flop).

    The losses are ½λθ² + ε_z θ, with λ = `curvature` and ε of mean 0 and variance s² = `variance`.
    The result is exact for 0 < ηλ < 2. `leading` gives its first term for cλ ≪ 1 and k ≫ 1.
    """
    scheme, epoch = uniform_scheme(sampler, "The stationary error"), Epoch(n, batch_size, lr)
    if scheme not in LEADING_TERMS:
        names = ", ".join(known.name for known in LEADING_TERMS)
        raise ValueError(f"The stationary error is known for {names}; not for {scheme.name}")
    if n % batch_size:
        raise ValueError(f"batch_size={batch_size} must divide n={n}")
    if lr * positive("curvature", curvature) >= 2:
        raise ValueError(f"SGD diverges at lr·curvature = {lr * curvature:g}: keep it below 2")
    noise = positive("variance", variance) / batch_size
    if leading:
        constant, power = LEADING_TERMS[scheme]
        return noise * constant * lr / curvature * (epoch.c * curvature) ** (power - 1)
    rate = lr * curvature
    if scheme.replacement:
        return noise * lr**2 / (rate * (2 - rate))
    # 1 − (1 − ηλ)^j for j = 0 … k, as sums: the differences would cancel where ηλ is tiny.
    powers = (1 - rate) ** torch.arange(epoch.steps, dtype=torch.float64)
    lost = rate * torch.cat([powers.new_zeros(1), powers.cumsum(0)])
    # What a period forgets of the noise of the batch in each place of the order, and of its start.
    places, start = lost[:-1], float(lost[-1])
    if scheme.flip_flop:
        places, start = (1 - start) * places + places.flip(0), start * (2 - start)
    added = noise * lr**2 * n / (n - 1) * float((places - places.mean()).square().sum())
    return added / (start**2 if scheme.redraw_every is None else start * (2 - start))
