"""Perko: summed gradient noise takes on the four schemes' copulas.

Each run draws N examples of a linear regression at its true weights, so an example's gradient is
x·ε, a product of two standard normals: variance 1, excess kurtosis 6. Our samplers order them for
four epochs. Sʲ(s) is the sum over the first ⌊sN⌋ examples of epoch j, over √N. In the limit it is
Gaussian, and Cov(Sⁱ(s), Sʲ(t)) is the copula Cⁱʲ(s, t).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sgd_dynamics import plotting
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._exponents import (
    SHUFFLES,
    exponent,
    matches,
    rms,
    show,
    show_all,
)
from sgd_dynamics.samplers import EpochSampler
from sgd_dynamics.theory import EpochedBrownianMotion

EPOCHS = 4
# No N below is a multiple of seven, so rounding to whole examples is part of what is measured.
SHARES = torch.arange(1, 7, dtype=torch.float64) / 7
# Of 300 correlated entries, the largest passes this many standard errors once in 500 times at most.
LARGEST_Z = 4.5
KURTOSIS_SIZES = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Measured:
    """One scheme, with a point for each share of each epoch."""

    copulas: Tensor  # (points, points)
    sums: list[Tensor]  # (runs, points) for each N
    gaps: Tensor  # (runs, sizes): the distance from the copulas of the covariance given the orders


def run(settings: Settings) -> list[Claim]:
    sizes, runs = ((8, 64), 500) if settings.quick else ((8, 64, 512, 4096), 20_000)
    generator = torch.Generator().manual_seed(settings.seed)
    measured = {s.name: _measure(s, sizes, runs, generator) for s in SHUFFLES}
    _plot(measured, sizes, settings)
    return _claims(sizes, measured, _short_sums(KURTOSIS_SIZES, 50 * runs, generator))


def _claims(
    sizes: tuple[int, ...], measured: dict[str, Measured], short_sums: Tensor
) -> list[Claim]:
    runs = max(len(m.sums[-1]) for m in measured.values())
    z = {name: _largest_z(m.sums[-1], m.copulas) for name, m in measured.items()}
    gaps = {name: exponent(sizes[-3:], m.gaps[:, -3:], rms) for name, m in measured.items()}
    kurtosis = exponent(KURTOSIS_SIZES, short_sums, _kurtosis)
    return [
        Claim(
            "The summed noise has covariance min(s, t) between epochs in the same order, st "
            "between independent ones and max(s + t − 1, 0) between reversed ones.",
            f"N = {sizes[-1]}, {runs} runs. The largest gap over 300 entries, in standard errors: "
            + "; ".join(f"{name} {value:.1f}" for name, value in z.items()),
            max(z.values()) < LARGEST_Z,
        ),
        Claim(
            "That holds for a single run's orders as N grows. No rate is given: rounding suggests "
            "N^(−1) for one order, and sampling N^(−1/2) for independent ones.",
            f"Exponent of the gap in N, from {sizes[-3:][0]} on: {show_all(gaps)}",
            all(fit.value + 3 * fit.stderr < 0 for fit in gaps.values()),
        ),
        Claim(
            "The limit is Gaussian, so the excess kurtosis of a sum falls as N^(−1).",
            f"Exponent for half an epoch, N = 2 to 32: {show(kurtosis)}",
            matches(kurtosis, -1),
        ),
    ]


def _gradients(runs: int, n: int, generator: torch.Generator) -> Tensor:
    return torch.randn(2, runs, n, generator=generator).prod(0)


def _measure(
    scheme: type[EpochSampler], sizes: tuple[int, ...], runs: int, generator: torch.Generator
) -> Measured:
    motion = EpochedBrownianMotion(scheme)
    rows = [
        torch.cat([motion.copula(i, j, SHARES[:, None], SHARES) for j in range(EPOCHS)], dim=1)
        for i in range(EPOCHS)
    ]
    copulas = torch.cat(rows)
    sums = [
        torch.cat([_sums(scheme, n, 500, generator) for _ in range(runs // 500)]) for n in sizes
    ]
    gaps = [_gaps(scheme, n, runs // 50, copulas, generator) for n in sizes]
    return Measured(copulas, sums, torch.stack(gaps, dim=1))


def _sums(scheme: type[EpochSampler], n: int, runs: int, generator: torch.Generator) -> Tensor:
    gradients, last = _gradients(runs, n, generator), (SHARES * n).long() - 1
    epochs = scheme.ensemble(n, EPOCHS, runs, generator)
    sums = [gradients.gather(1, orders).cumsum(1)[:, last] for orders in epochs]
    return torch.cat(sums, dim=1).double() / math.sqrt(n)


def _gaps(
    scheme: type[EpochSampler], n: int, runs: int, copulas: Tensor, generator: torch.Generator
) -> Tensor:
    """Given its orders, a run's sums have the covariance (examples in both sums)/N."""
    orders = torch.stack(list(scheme.ensemble(n, EPOCHS, runs, generator)), dim=1)
    included = orders.argsort()[:, :, None] < (SHARES * n).long()[:, None]
    included = included.flatten(1, 2).float()
    return (included @ included.mT / n - copulas).square().mean((1, 2)).sqrt()


def _largest_z(sums: Tensor, copulas: Tensor) -> float:
    products = sums[:, :, None] * sums[:, None]
    return float(((products.mean(0) - copulas) / products.std(0)).abs().max() * len(sums) ** 0.5)


def _short_sums(sizes: tuple[int, ...], runs: int, generator: torch.Generator) -> Tensor:
    sums = []
    for n in sizes:
        (orders,) = SHUFFLES[0].ensemble(n, 1, runs, generator)
        sums.append(_gradients(runs, n, generator).gather(1, orders[:, : n // 2]).sum(1))
    return torch.stack(sums, dim=1).double()


def _kurtosis(sums: Tensor) -> Tensor:
    return sums.pow(4).mean(0) / sums.square().mean(0).square() - 3


def _plot(measured: dict[str, Measured], sizes: tuple[int, ...], settings: Settings) -> None:
    fig, axes = plotting.figure(2, len(measured), panel=(2.7, 2.6), sharex=True, sharey=True)
    shares = SHARES.repeat(EPOCHS)
    for (name, m), column in zip(measured.items(), axes.T, strict=True):
        for ax, covariance in zip(column, (m.sums[-1].T.cov(), m.copulas), strict=True):
            bridge = (covariance - shares[:, None] * shares).numpy()
            extent = (0, EPOCHS, 0, EPOCHS)
            image = ax.imshow(
                bridge, origin="lower", extent=extent, cmap="RdBu_r", vmin=-0.25, vmax=0.25
            )
            ax.grid(False)
        column[0].set_title(name, fontsize=10)
        column[1].set_xlabel("epoch")
    axes[0, 0].set_ylabel(f"samplers, N = {sizes[-1]}")
    axes[1, 0].set_ylabel("closed form")
    fig.colorbar(image, ax=axes, shrink=0.7, label="covariance − st")
    plotting.save(fig, settings.out / "copulas")

    fig, ax = plotting.figure()
    for name, m in measured.items():
        ax.loglog(sizes, rms(m.gaps), "o-", color=plotting.SCHEME_COLOURS[name], label=name)
    ax.set(xlabel="examples N", ylabel="one run's distance from the copulas")
    plotting.legend(ax)
    plotting.save(fig, settings.out / "copula_gaps")
