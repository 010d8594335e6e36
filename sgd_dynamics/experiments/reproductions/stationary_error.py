"""The error that each scheme leaves on a quadratic, against η and n.

SGD with batch size 1 on ½θ² + ε_z θ, with the samplers' own orders and ε of mean 0 and variance 1.
The squared error is taken at the end of a pair of epochs, long after the start is forgotten.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sgd_dynamics import plotting
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._exponents import (
    exponent,
    matches,
    show,
    tick_at,
)
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.theory import stationary_error
from sgd_dynamics.theory.drift.variance import LEADING_TERMS
from sgd_dynamics.theory.schemes import Scheme

FORMULAS = ("η/2", "η²n/12", "η³n²/24", "η⁴n³/45", "η⁵n⁴/45")
# In units of 1/(ηn) epochs; what is then left of the start is e⁻⁷ of the error.
BURN_IN = 7
Sweep = list[tuple[float, int]]


def run(settings: Settings) -> list[Claim]:
    replicas, factors = (200, (2, 4)) if settings.quick else (2000, (1, 2, 4, 8))
    rates, sizes = [factor / 2000 for factor in factors], [25 * factor for factor in factors]
    sweeps = [(lr, 50) for lr in rates], [(0.001, n) for n in sizes]
    grids: tuple[Sequence[float], ...] = rates, sizes
    generator = torch.Generator().manual_seed(settings.seed)
    fig, axes = plotting.figure(1, 2, panel=(4.8, 3.8), sharey=True)
    claims = []
    for scheme, formula in zip(LEADING_TERMS, FORMULAS, strict=True):
        fits, ratios = [], []
        for ax, sweep, places in zip(axes, sweeps, grids, strict=True):
            squares = torch.column_stack(
                [_errors(scheme, *at, replicas, generator) for at in sweep]
            )
            leading = _leading(scheme, sweep)
            fits.append(exponent(places, squares, lambda part: part.mean(0)))
            ratios.append(squares / leading)
            colour = plotting.SCHEME_COLOURS[scheme.name]
            ax.loglog(places, leading, color=colour, label=f"{scheme.name}: {formula}")
            ax.plot(places, squares.mean(0), "o", color=colour, markersize=4)
        claims.append(_claim(scheme, formula, fits, Estimate.mean_of(torch.cat(ratios).flatten())))
    for ax, label, places in zip(axes, ("η (n = 50)", "n (η = 0.001)"), grids, strict=True):
        ax.set_xlabel(label)
        tick_at(ax, places)
    axes[0].set_ylabel("squared error: measured dots, predicted lines")
    plotting.legend(axes[1], loc="center left", bbox_to_anchor=(1, 0.5))
    plotting.save(fig, settings.out / "stationary_error")
    return claims


def _claim(scheme: Scheme, formula: str, fits: Sequence[Estimate], ratio: Estimate) -> Claim:
    """`fits` are the powers of η and of n, and `ratio` is the error over the formula's."""
    _, power = LEADING_TERMS[scheme]
    return Claim(
        f"{scheme.name}: the stationary squared error is {formula}",
        f"{show(ratio)} times that; powers {show(fits[0])} of η and {show(fits[1])} of n",
        matches(fits[0], power) and matches(fits[1], power - 1) and matches(ratio, 1),
    )


def _leading(scheme: Scheme, sweep: Sweep) -> Tensor:
    values = [stationary_error(scheme, lr=lr, curvature=1, n=n, leading=True) for lr, n in sweep]
    return torch.tensor(values, dtype=torch.float64)


def _errors(scheme: Scheme, lr: float, n: int, replicas: int, generator: torch.Generator) -> Tensor:
    """Each replica's last θ², (replicas,)."""
    noise = torch.randn(n, generator=generator, dtype=torch.float64)
    noise = (noise - noise.mean()) / noise.std(correction=0)
    # The n steps θ ← (1 − η)θ − ηε of an epoch, as one product.
    weights = lr * (1 - lr) ** torch.arange(n, dtype=torch.float64).flip(0)
    theta = torch.zeros(replicas, dtype=torch.float64)
    for orders in scheme.ensemble(n, 2 * math.ceil(BURN_IN / (2 * lr * n)), replicas, generator):
        theta = (1 - lr) ** n * theta - noise[orders] @ weights
    return theta.square()
