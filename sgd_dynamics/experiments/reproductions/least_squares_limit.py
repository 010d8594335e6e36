"""Perko: for linear regression the limit is distributed as least squares.

Three Gaussian features with covariance κ, and noise of deviation 1/2. The model has the population
risk, σσᵀ = h·κ/4, T = N·h with h = 0.01, and u = (1 + t)^(−1/2), under random reshuffling. Its
paths start at the true weights. Ordinary least squares is fitted to as many fresh data sets of N
examples as the model has paths.
"""

import torch
from torch import Tensor

from sgd_dynamics import plotting
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._exponents import (
    exponent,
    matches,
    rms,
    show,
    show_all,
    tick_at,
    total_variance,
)
from sgd_dynamics.samplers import RandomReshuffle
from sgd_dynamics.schedules import PowerLaw
from sgd_dynamics.statistics import jackknife
from sgd_dynamics.theory import EpochedBrownianMotion, Quadratic, YoungEquation
from sgd_dynamics.theory.continuous_time.young import Solution

KAPPA = torch.tensor([[1.0, 0.5, 0.0], [0.5, 1.0, 0.3], [0.0, 0.3, 1.5]], dtype=torch.float64)
TRUTH = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)
NOISE, RATE, EXAMPLES_PER_STEP = 0.5, 0.01, 4
# Of nine entries, the largest passes this many standard errors about once in 250 times.
LARGEST_Z = 3.5


def run(settings: Settings) -> list[Claim]:
    sizes = (16, 64) if settings.quick else (16, 32, 64, 128, 256, 512)
    paths, time = (200, 50) if settings.quick else (10_000, 400)
    generator = torch.Generator().manual_seed(settings.seed)
    first_seed = settings.seed * len(sizes)
    solutions = [_solve(n, time, paths, first_seed + i) for i, n in enumerate(sizes)]
    limits = torch.stack([solution.limit.points for solution in solutions], dim=1)
    fits = torch.stack([_least_squares(n, paths, generator) for n in sizes], dim=1)
    _plot(sizes, limits, fits, solutions[0], settings)
    return _claims(sizes, solutions, limits, fits, time)


def _claims(
    sizes: tuple[int, ...], solutions: list[Solution], limits: Tensor, fits: Tensor, time: float
) -> list[Claim]:
    """`limits` and `fits` are (paths, sizes, 3)."""
    ends = torch.stack([solution.values[:, -1] for solution in solutions], dim=1)
    z = _largest_z(limits[:, -1], fits[:, -1])
    both = torch.stack([fits, limits], dim=-1)
    ratios = {
        f"N = {n}": jackknife(
            lambda part: total_variance(part[..., 0]) / total_variance(part[..., 1]), both[:, i]
        )
        for i, n in enumerate(sizes)
    }
    rates = {"model": exponent(sizes, limits, total_variance)}
    rates["least squares"] = exponent(sizes[-3:], fits[:, -3:], total_variance)
    late = solutions[0].times >= time / 2
    approach = exponent(solutions[0].times[late], _distances(solutions[0])[:, late], rms)
    left = float((total_variance(ends - limits) / total_variance(limits)).max().sqrt())
    return [
        Claim(
            "Each path tends to the point where ∇R = σŴ(T)/T, at least as fast as t^(−1/2).",
            f"At t = {time} the distance is at most {left:.1%} of the limits' spread. Its exponent "
            f"at the ends of epochs, N = {sizes[0]}: {show(approach)}",
            all(s.limit.converged for s in solutions) and approach.value < -0.5,
        ),
        Claim(
            "For N ≫ d the limit has the mean and covariance of least squares.",
            f"N = {sizes[-1]}, {len(fits)} of each: the largest gap over 3 means and 6 "
            f"covariances is {z:.1f} standard errors. Variance of least squares over the model's, "
            f"which for Gaussian features is N/(N − 4): {show_all(ratios)}",
            z < LARGEST_Z,
        ),
        Claim(
            "The covariance is σ_ε²κ⁻¹/N.",
            f"Exponent of its trace in N (least squares: the three largest N): {show_all(rates)}",
            all(matches(rate, -1) for rate in rates.values()),
        ),
    ]


def _solve(n: int, time: float, paths: int, seed: int) -> Solution:
    motion = EpochedBrownianMotion(RandomReshuffle, n * RATE, dim=3, seed=seed)
    sigma = NOISE * RATE**0.5 * torch.linalg.cholesky(KAPPA)
    equation = YoungEquation(
        Quadratic(KAPPA, TRUTH), motion, sigma=sigma, schedule=PowerLaw(1, 0.5)
    )
    epochs, steps = round(time / motion.period), min(n // EXAMPLES_PER_STEP, 32)
    every = steps * max(1, epochs // 50)
    return equation.solve(
        TRUTH, epochs=epochs, steps_per_epoch=steps, paths=paths, record_every=every
    )


def _least_squares(n: int, runs: int, generator: torch.Generator) -> Tensor:
    normal = torch.randn(runs, n, 4, generator=generator, dtype=torch.float64)
    x = normal[..., :3] @ torch.linalg.cholesky(KAPPA).T
    y = x @ TRUTH + NOISE * normal[..., 3]
    return torch.linalg.lstsq(x, y[..., None]).solution[..., 0]


def _distances(solution: Solution) -> Tensor:
    return (solution.values - solution.limit.points[:, None]).norm(dim=2)


def _largest_z(first: Tensor, second: Tensor) -> float:
    """The largest gap between two samples' means and second moments, in standard errors."""
    rows, columns = torch.triu_indices(3, 3)
    errors = (first - TRUTH, second - TRUTH)
    a, b = (torch.cat([e, e[:, rows] * e[:, columns]], dim=1) for e in errors)
    return float(((a.mean(0) - b.mean(0)) / ((a.var(0) + b.var(0)) / len(a)).sqrt()).abs().max())


def _plot(
    sizes: tuple[int, ...], limits: Tensor, fits: Tensor, solution: Solution, settings: Settings
) -> None:
    fig, (cloud, spread, approach) = plotting.figure(1, 3, panel=(3.6, 3.2))
    for label, points in ("least squares", fits), ("the model's limit", limits):
        cloud.plot(*points[:600, -1, :2].T, ".", ms=3, alpha=0.6, label=label)
        spread.loglog(sizes, total_variance(points), "o-", label=label)
    approach.loglog(solution.times[1:], rms(_distances(solution))[1:], color=plotting.VERMILION)
    cloud.set(title=f"N = {sizes[-1]}", xlabel="first weight", ylabel="second weight")
    spread.set(title="Spread", xlabel="examples N", ylabel="trace of the covariance")
    approach.set(title=f"Approach, N = {sizes[0]}", xlabel="time", ylabel="distance from the limit")
    tick_at(spread, sizes)
    plotting.legend(spread)
    plotting.save(fig, settings.out / "least_squares_limit")
