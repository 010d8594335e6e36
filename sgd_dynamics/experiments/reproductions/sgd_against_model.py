"""Perko: real SGD beside its continuous-time model, for each scheme.

Two problems of 512 examples, in batches of 16: linear regression on five Gaussian features, and
logistic regression of digits (0 to 4 against 5 to 9) with a ridge of 0.1. The rate makes T·λ₁ = 1
and decays as (1 + t/T)^(−1/2). Runs start at 0.9 times the minimum, since the model keeps the
gradient covariance of its start. Means and variances are over the orders, on fixed data, and a
variance is summed over the weights. The exponents in the rate are for a constant rate.

The paper proposes the model for single examples and does not say how close it is. The claims here
are what a user of the model would hope for, with batches.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgd_dynamics import plotting
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.experiments.config import DataConfig
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._exponents import (
    SHUFFLES,
    exponent,
    matches,
    show,
    show_all,
    total_variance,
)
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.samplers import EpochSampler, WithReplacement
from sgd_dynamics.schedules import PowerLaw
from sgd_dynamics.statistics import jackknife
from sgd_dynamics.theory import model_paths, sgd_paths

SCHEMES = (*SHUFFLES, WithReplacement)
BATCH_SIZE, EPOCHS, RIDGE = 16, 4, 0.1
# The model is of first order in the rate. It passes within this factor of SGD's variance, and with
# its mean within this share of the way that SGD's mean has come.
FACTOR, SHARE = 1.25, 0.05


@dataclass(frozen=True)
class Problem:
    objective: Objective
    lr: float
    paths: int
    seed: int

    @property
    def steps(self) -> int:
        return self.objective.n // BATCH_SIZE

    def both(self, scheme: type[EpochSampler], epochs: int, decay: bool) -> Tensor:
        """The weights of SGD and of the model: (paths, 2, steps, d)."""
        schedule = PowerLaw(1 / (self.steps * self.lr), 0.5) if decay else None
        runs = [
            simulate(
                self.objective,
                scheme,
                lr=self.lr,
                batch_size=BATCH_SIZE,
                epochs=epochs,
                paths=self.paths,
                schedule=schedule,
                seed=self.seed,
            )
            for simulate in (sgd_paths, model_paths)
        ]
        return torch.stack([run.values for run in runs], dim=1).cpu()


class Ridge(nn.Linear):
    """Gives each example's logit and the ridge penalty side by side."""

    def forward(self, x: Tensor) -> Tensor:
        penalty = RIDGE / 2 * self.weight.square().sum()
        return torch.cat([super().forward(x), penalty.expand(len(x), 1)], dim=1)


def run(settings: Settings) -> list[Claim]:
    n, paths = (64, 16) if settings.quick else (512, 400)
    problems = {"linear regression": _linear, "ridge logistic regression": _logistic}
    claims = []
    if settings.quick:
        del problems["linear regression"]
    for name, build in problems.items():
        problem = _near_minimum(build(n, settings), paths, settings.seed)
        runs = {scheme.name: problem.both(scheme, EPOCHS, decay=True) for scheme in SCHEMES}
        _plot(name, runs, problem.steps, settings)
        claims += _claims(name, runs, problem.steps)
        claims.append(_exponent_claim(name, problem, (2, 4) if settings.quick else (4, 8, 16)))
    return claims


def _linear(n: int, settings: Settings) -> Objective:
    generator = torch.Generator().manual_seed(settings.seed)
    normal = torch.randn(n, 6, generator=generator, dtype=torch.float64).to(settings.device)
    x = normal[:, :5] * torch.linspace(0.5, 1, 5).to(normal)
    y = x.sum(1, keepdim=True) + normal[:, 5:]
    return Objective(nn.Linear(5, 1, bias=False).to(x), F.mse_loss, (x, y))


def _logistic(n: int, settings: Settings) -> Objective:
    def loss(output: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(output[:, 0], target) + output[:, 1].mean()

    images, labels = load_data(DataConfig(data="digits", train_size=n), settings.device).train
    x = images.flatten(1).double()
    return Objective(Ridge(64, 1, bias=False).to(x), loss, (x, (labels >= 5).double()))


def _near_minimum(objective: Objective, paths: int, seed: int) -> Problem:
    objective = objective.at(torch.zeros_like(objective.theta))
    identity = torch.eye(objective.dim).to(objective.theta)
    for _ in range(6):  # Newton's method, which has converged by then.
        hessian = Hessian(objective) @ identity
        objective = objective.at(
            objective.theta - torch.linalg.solve(hessian, objective.gradient())
        )
    lr = BATCH_SIZE / objective.n / float(torch.linalg.eigvalsh(hessian)[-1])
    return Problem(objective.at(0.9 * objective.theta), lr, paths, seed)


def _ratio(model: Tensor, sgd: Tensor) -> Estimate:
    """The model's variance over SGD's, as a geometric mean over steps, from (paths, steps, d)."""
    return jackknife(
        lambda part: (total_variance(part[:, 0]) / total_variance(part[:, 1])).log().mean().exp(),
        torch.stack([model, sgd], dim=1),
    )


def _mean_gap(both: Tensor) -> Tensor:
    """The distance between the last means, over the way that SGD's has come."""
    sgd, model = both[:, :, -1].mean(0)
    return (model - sgd).norm() / (sgd - both[0, 0, 0]).norm()


def _claims(problem: str, runs: dict[str, Tensor], k: int) -> list[Claim]:
    middles, ends = slice(k // 2, None, k), slice(2 * k, None, 2 * k)

    def ratios(where: slice, model_of: Callable[[str], str] = str) -> dict[str, Estimate]:
        return {
            name: _ratio(runs[model_of(name)][:, 1, where], both[:, 0, where])
            for name, both in runs.items()
        }

    def close(fit: Estimate) -> bool:
        return 1 / FACTOR <= fit.value <= FACTOR

    inside, across = ratios(middles), ratios(ends)
    ordinary = ratios(ends, lambda _: WithReplacement.name)
    del ordinary[WithReplacement.name]
    gaps = {s.name: jackknife(_mean_gap, runs[s.name][:, :, [0, -1]]) for s in SHUFFLES}
    return [
        Claim(
            f"{problem}: the model has SGD's mean.",
            f"Gap after {EPOCHS} epochs, as a share of the way come: {show_all(gaps)}",
            all(gap.value <= SHARE for gap in gaps.values()),
        ),
        Claim(
            f"{problem}: the model has SGD's variance inside an epoch.",
            f"Model over SGD in the middle of epochs: {show_all(inside)}",
            all(map(close, inside.values())),
        ),
        Claim(
            f"{problem}: the model has SGD's variance across epochs.",
            f"Model over SGD at the end of even epochs: {show_all(across)}",
            all(map(close, across.values())),
        ),
        Claim(
            f"{problem}: ordinary Brownian motion does not describe sampling without replacement.",
            f"Its variance over SGD's at the end of even epochs: {show_all(ordinary)}",
            not any(map(close, ordinary.values())),
        ),
    ]


def _exponent_claim(name: str, problem: Problem, divisors: tuple[int, ...]) -> Claim:
    problems = [
        replace(problem, lr=problem.lr / i, paths=problem.paths // 4, seed=problem.seed + i)
        for i in divisors
    ]
    rates, measured, agrees = [p.lr for p in problems], [], True
    for scheme in SCHEMES:
        ends = torch.stack([p.both(scheme, 2, decay=False)[:, :, -1] for p in problems], dim=2)
        sgd, model = (exponent(rates, part, total_variance) for part in ends.unbind(1))
        gap = Estimate(sgd.value - model.value, (sgd.stderr**2 + model.stderr**2) ** 0.5)
        measured.append(f"{scheme.name} {show(sgd)} and {show(model)}")
        agrees &= matches(gap, 0)
    return Claim(
        f"{name}: the variance after two epochs has the same power of the rate in both.",
        "Exponents of SGD and of the model: " + "; ".join(measured),
        agrees,
    )


def _plot(problem: str, runs: dict[str, Tensor], k: int, settings: Settings) -> None:
    fig, axes = plotting.figure(2, len(SHUFFLES), panel=(2.8, 2.5), sharex=True, sharey="row")
    ordinary = runs[WithReplacement.name][:, 1]
    epochs = torch.arange(ordinary.shape[1]) / k
    for scheme, (mean, variance) in zip(SHUFFLES, axes.T, strict=True):
        sgd, model = runs[scheme.name].unbind(1)
        way = F.normalize(sgd[:, -1].mean(0) - sgd[0, 0], dim=0)
        for weights, label, style in (
            (sgd, "SGD", {"color": plotting.SCHEME_COLOURS[scheme.name], "linewidth": 3}),
            (model, "epoched model", {"color": plotting.BLACK, "linewidth": 1}),
            (ordinary, "ordinary model", {"color": plotting.GREY, "linestyle": "--"}),
        ):
            mean.plot(epochs, (weights.mean(0) - weights[0, 0]) @ way, label=label, **style)
            variance.semilogy(epochs[1:], total_variance(weights)[1:], **style)
        mean.set_title(scheme.name, fontsize=10)
        variance.set_xlabel("epoch")
    axes[0, 0].set_ylabel("mean's progress")
    axes[1, 0].set_ylabel("variance")
    plotting.legend(axes[0, 0])
    fig.suptitle(problem.capitalize())
    plotting.save(fig, settings.out / problem.replace(" ", "_"))
