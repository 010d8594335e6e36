"""Perko: the rate t^(−β), its logarithm, and the factor T^(1/2−β).

The Young equation for R = λy²/2, σ = 1 and u = (1 + t)^(−β), from its limit y = 0 with V = 0. (V
only shifts the limit of a linear equation.) An epoch's error is its largest |Y|. λ is set so that
u·T·λ = 0.03 at the last epoch for T = 1: the start is long forgotten, and an epoch is short against
1/(uλ), which is the regime that the rates describe.
"""

from dataclasses import dataclass
from itertools import islice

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
    slope,
    tick_at,
)
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.samplers import EpochSampler, WithReplacement
from sgd_dynamics.schedules import PowerLaw
from sgd_dynamics.statistics import jackknife
from sgd_dynamics.theory import EpochedBrownianMotion, Quadratic, YoungEquation

BETAS = (0.3, 0.5, 0.7)
PERIODS = (0.25, 0.5, 1.0, 2.0, 4.0)
# The error at the end of a pair of epochs goes as u to these powers, from the stationary variances.
END_POWERS = dict(zip((s.name for s in SHUFFLES), (1, 1.5, 2, 2.5), strict=True))


@dataclass(frozen=True)
class Size:
    epochs: int
    steps: int
    paths: int

    @property
    def fitted(self) -> Tensor:
        """The even epoch counts that rates are fitted on: the last three doublings."""
        return torch.arange(self.epochs // 8, self.epochs + 1, 2)


@dataclass(frozen=True)
class Errors:
    """|Y| for each path and epoch: the largest inside the epoch, and the value at its end."""

    largest: Tensor
    at_end: Tensor


def run(settings: Settings) -> list[Claim]:
    long = Size(32, 4, 32) if settings.quick else Size(2048, 32, 256)
    short = Size(16, 4, 32) if settings.quick else Size(512, 16, 256)
    by_time = {
        beta: {
            s.name: _errors(s, beta, 1.0, long, settings.seed) for s in (*SHUFFLES, WithReplacement)
        }
        for beta in BETAS
    }
    by_period = {
        beta: {s.name: _last_errors(s, beta, short, settings.seed) for s in SHUFFLES}
        for beta in BETAS
    }
    _plot(by_time[0.5], by_period, settings)
    return [
        *(_rate_claim(beta, by_time[beta], long) for beta in BETAS),
        _logarithm_claim(by_time[0.5], 0.5),
        *(_period_claim(beta, by_period[beta]) for beta in BETAS),
        *(_end_claim(beta, by_time[beta], long) for beta in BETAS),
    ]


def _errors(
    scheme: type[EpochSampler], beta: float, period: float, size: Size, seed: int
) -> Errors:
    schedule = PowerLaw(1.0, beta)
    risk = Quadratic(torch.tensor([[0.03 / schedule(size.epochs)]], dtype=torch.float64))
    motion = EpochedBrownianMotion(scheme, period, seed=seed, pinned=True)
    steps = YoungEquation(risk, motion, sigma=1.0, schedule=schedule).steps(
        torch.zeros(1).double(), epochs=size.epochs, steps_per_epoch=size.steps, paths=size.paths
    )
    next(steps)
    errors = Errors(*torch.empty(2, size.paths, size.epochs, dtype=torch.float64))
    for epoch in range(size.epochs):
        inside = torch.cat(list(islice(steps, size.steps)), dim=1).abs()
        errors.largest[:, epoch], errors.at_end[:, epoch] = inside.amax(1), inside[:, -1]
    return errors


def _last_errors(scheme: type[EpochSampler], beta: float, size: Size, seed: int) -> Tensor:
    """The last epoch's error, (paths, periods), with other paths for each period."""
    seeds = range(seed * len(PERIODS), (seed + 1) * len(PERIODS))
    runs = [_errors(scheme, beta, T, size, s) for T, s in zip(PERIODS, seeds, strict=True)]
    return torch.stack([errors.largest[:, -1] for errors in runs], dim=1)


def _rate(errors: Tensor, size: Size) -> Estimate:
    return exponent(size.fitted, errors[:, size.fitted - 1], rms)


def _rate_claim(beta: float, errors: dict[str, Errors], size: Size) -> Claim:
    fits = {name: _rate(e.largest, size) for name, e in errors.items()}
    return Claim(
        f"β = {beta}: without replacement the error falls as t^(−{beta}), up to a logarithm.",
        f"Exponent of an epoch's typical error, epochs {size.epochs // 8} to {size.epochs}: "
        + show_all(fits),
        all(matches(fits[s.name], -beta) for s in SHUFFLES),
    )


def _worst(errors: Errors, beta: float) -> tuple[Tensor, Tensor]:
    """Window lengths J, and each path's largest (error/u)² over J epochs from half-way on."""
    epochs = errors.largest.shape[1]
    u = (1.5 + torch.arange(epochs)) ** -beta
    worst = (errors.largest / u)[:, epochs // 2 :].square().cummax(1).values
    windows = 2 ** torch.arange(2, (epochs // 2).bit_length())
    return windows.double(), worst[:, windows - 1]


def _growth(windows: Tensor, worst: Tensor) -> Estimate:
    return jackknife(lambda part: slope(windows.log(), part.mean(0)), worst)


def _logarithm_claim(errors: dict[str, Errors], beta: float) -> Claim:
    fits = {s.name: _growth(*_worst(errors[s.name], beta)) for s in SHUFFLES}
    return Claim(
        "The worst error carries a factor √(log t), except where only finitely many epochs differ.",
        f"β = {beta}. Slope of the largest (error/u)² in J epochs against log J, which is 1/2 for "
        f"independent bridges and 0 without the logarithm: {show_all(fits)}",
        all(matches(fits[s.name], 0.5 if s.redraw_every else 0) for s in SHUFFLES),
    )


def _period_claim(beta: float, errors: dict[str, Tensor]) -> Claim:
    fits = {name: exponent(PERIODS, last, rms) for name, last in errors.items()}
    return Claim(
        f"β = {beta}: after a given number of epochs the error goes as T^({0.5 - beta:.1f}).",
        f"Exponent in T from {PERIODS[0]} to {PERIODS[-1]}: {show_all(fits)}",
        all(matches(fit, 0.5 - beta) for fit in fits.values()),
    )


def _end_claim(beta: float, errors: dict[str, Errors], size: Size) -> Claim:
    fits = {name: _rate(errors[name].at_end, size) for name in END_POWERS}
    measured = (
        f"{name} {show(fit)} ({-beta * END_POWERS[name]:.2f})" for name, fit in fits.items()
    )
    return Claim(
        f"β = {beta}: t^(−{beta}) is an upper bound, so it holds at the ends of epochs too.",
        "Exponent at the end of even epochs, with that of the stationary variance in brackets: "
        + "; ".join(measured),
        all(fit.value < -beta or matches(fit, -beta) for fit in fits.values()),
    )


def _plot(
    errors: dict[str, Errors], by_period: dict[float, dict[str, Tensor]], settings: Settings
) -> None:
    fig, ((inside, ends), (logarithm, period)) = plotting.figure(2, 2)
    for name, e in errors.items():
        style = {"color": plotting.SCHEME_COLOURS[name], "label": name}
        even = torch.arange(2, e.largest.shape[1] + 1, 2)
        inside.loglog(even, rms(e.largest)[1::2], **style)
        ends.loglog(even, rms(e.at_end)[1::2], **style)
        if name in END_POWERS:
            windows, worst = _worst(e, 0.5)
            logarithm.semilogx(windows, worst.mean(0), "o-", **style)
    for ax in inside, ends:
        ax.loglog(even, even**-0.5, "--", color=plotting.BLACK, label=r"$\propto t^{-\beta}$")
    for beta, by_scheme in by_period.items():
        for name, last in by_scheme.items():
            period.loglog(PERIODS, rms(last), "o", color=plotting.SCHEME_COLOURS[name], ms=4)
        line = rms(last)[PERIODS.index(1.0)] * torch.tensor(PERIODS) ** (0.5 - beta)
        period.loglog(PERIODS, line, "--", color=plotting.BLACK, linewidth=1)
        period.annotate(f"β = {beta}", (1.0, 1.2 * line[PERIODS.index(1.0)]), ha="center")
    inside.set(title="Inside an epoch, β = 0.5", xlabel="epoch", ylabel="largest error")
    ends.set(title="At the end of even epochs", xlabel="epoch", ylabel="error")
    logarithm.set(
        title="The logarithm", xlabel="epochs J", ylabel="largest (error / u)² in J epochs"
    )
    period.set(title=r"Against $T^{1/2-\beta}$", xlabel="period T", ylabel="last epoch's error")
    period.margins(y=0.15)
    tick_at(period, PERIODS)
    plotting.legend(inside, loc="lower left", framealpha=0)
    inside.set_ylim(bottom=inside.get_ylim()[0] / 2)
    plotting.save(fig, settings.out / "convergence_rate")
