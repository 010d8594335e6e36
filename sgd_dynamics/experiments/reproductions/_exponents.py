"""Power laws fitted to simulated paths, with error bars from leaving groups of paths out."""

from collections.abc import Callable, Sequence

import torch
from matplotlib.axes import Axes
from torch import Tensor

from sgd_dynamics.linalg import Estimate
from sgd_dynamics.samplers import (
    FlipFlopRandomReshuffle,
    FlipFlopSingleShuffle,
    RandomReshuffle,
    SingleShuffle,
)
from sgd_dynamics.statistics import jackknife

SHUFFLES = (SingleShuffle, RandomReshuffle, FlipFlopSingleShuffle, FlipFlopRandomReshuffle)
# The claims are limits. This much of an exponent is put down to finite sizes and horizons.
ALLOWANCE = 0.05


def slope(x: Tensor, y: Tensor) -> Tensor:
    """The least-squares slope of y against x."""
    centred = x - x.mean()
    return (centred * y).sum() / centred.square().sum()


def exponent(
    x: Tensor | Sequence[float], samples: Tensor, size: Callable[[Tensor], Tensor]
) -> Estimate:
    """p in size(samples) ∝ xᵖ, where `size` reduces the samples to one number for each x."""
    log_x = torch.as_tensor(x, dtype=torch.float64).log()
    return jackknife(lambda part: slope(log_x, size(part).log()), samples)


def rms(samples: Tensor) -> Tensor:
    """The root mean square over the first axis."""
    return samples.square().mean(0).sqrt()


def total_variance(samples: Tensor) -> Tensor:
    """The trace of the covariance over the first axis, of vectors along the last."""
    return samples.var(0).sum(-1)


def matches(fit: Estimate, expected: float) -> bool:
    """Whether a fit is within three standard errors, plus the allowance, of what is expected."""
    return abs(fit.value - expected) <= 3 * fit.stderr + ALLOWANCE


def tick_at(ax: Axes, places: Sequence[float]) -> None:
    """Label a short logarithmic x axis at the measured places, where the default labels collide."""
    ax.set_xticks([], minor=True)
    ax.set_xticks(places, [f"{place:g}" for place in places])


def show(fit: Estimate) -> str:
    """The fit to three decimals, as "value ± standard error"."""
    return f"{fit.value:.3f} ± {fit.stderr:.3f}"


def show_all(fits: dict[str, Estimate]) -> str:
    """Named fits on one line."""
    return "; ".join(f"{name} {show(fit)}" for name, fit in fits.items())
