"""Beneventano, Figure 3: ‖c∇²L‖ of shallow nets is in the hundreds.

The first 10,000 CIFAR-10 images, random reshuffling, η = 0.01 and b = 32, 64 and 128, with c = ηk.
The paper leaves the rest open. We take each pixel standardized, one hidden layer of 64 tanh units,
½‖f − onehot‖², 100 epochs and three seeds, and measure on all 10,000 images.
"""

from dataclasses import replace
from itertools import pairwise
from math import ceil
from typing import Any

from sgd_dynamics import plotting
from sgd_dynamics.callbacks import Context
from sgd_dynamics.experiments.analysis.seeds import over_seeds, plus_minus
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._runs import base_config, tracked
from sgd_dynamics.run import Run

NORM = "hessian/epoch_norm"
PUBLISHED = {128: 150, 32: 437}
MEASUREMENTS = 4
# The network is our own choice, so only a rough match can be asked for.
FACTOR = 1.5


def run(settings: Settings) -> list[Claim]:
    shared = {"model": "shallow", "loss": "mse", "lr": 0.01}
    if settings.quick:
        base = base_config(settings, "digits", train_size=256, epochs=1, width=8, **shared)
    else:
        images = {"train_size": 10_000, "subset": "first", "normalize": "pixel"}
        base = base_config(settings, "cifar10", **images, epochs=100, width=64, **shared)
    seeds = 1 if settings.quick else 3
    data = load_data(base, settings.device)
    runs: dict[int, list[Run]] = {}
    for b in (128, 64, 32):
        every = ceil(base.epochs / MEASUREMENTS) * ceil(len(data.train[1]) / b)
        for seed in range(settings.seed, settings.seed + seeds):
            config = replace(base, batch_size=b, seed=seed, every=every)
            one = tracked(settings, f"b={b}/seed-{seed}", config, data, [_epoch_norm])
            runs.setdefault(b, []).append(one)
    _plot(runs, settings)
    return _claims(runs)


def _epoch_norm(context: Context) -> dict[str, Any]:
    """c·max(λ₁, −λ_min). The bottom of the spectrum is far smaller, so a rough solve will do."""
    top = context.top("hessian", 1).values[0]
    bottom = context.hessian.bottom(1, tol=0.3).values[0]
    c = context.lr * context.setting.steps_per_epoch
    return {"hessian/lambda_1": top, NORM: c * max(top, -bottom)}


def _claims(runs: dict[int, list[Run]]) -> list[Claim]:
    def text(b: int, key: str, index: int) -> str:
        return plus_minus(one.series(key)[1][index] for one in runs[b])

    ends = {b: over_seeds(group, NORM).mean[-1] for b, group in runs.items()}
    lowest = min(min(one.series(NORM)[1]) for group in runs.values() for one in group)
    values = [
        Claim(
            f"At the end of training ‖c∇²L‖ is about {published} for b = {b}.",
            f"{text(b, NORM, -1)}, from {text(b, NORM, 0)} at the start; λ₁ ends at "
            f"{text(b, 'hessian/lambda_1', -1)}.",
            1 / FACTOR <= ends[b] / published <= FACTOR,
        )
        for b, published in PUBLISHED.items()
    ]
    return [
        *values,
        Claim(
            "It grows as b falls.",
            "; ".join(f"b = {b}: {text(b, NORM, -1)}" for b in runs) + ".",
            all(a < b for a, b in pairwise(ends.values())),
        ),
        Claim(
            "It is far above 1, where theories that need c∇²L ≪ 1 do not apply.",
            f"Its lowest value at any measurement of any run is {lowest:.3g}.",
            lowest > 10,
        ),
    ]


def _plot(runs: dict[int, list[Run]], settings: Settings) -> None:
    fig, (left, right) = plotting.figure(1, 2)
    for (b, group), colour in zip(runs.items(), plotting.PALETTE, strict=False):
        line = {"color": colour, "marker": ".", "label": f"b = {b}"}
        for ax, key in (left, NORM), (right, "hessian/lambda_1"):
            steps, mean, deviation = over_seeds(group, key)
            plotting.band(ax, steps / group[0].setting.steps_per_epoch, mean, deviation, **line)
        if b in PUBLISHED:
            last = group[0].records[-1]["epoch"]
            left.plot(last, PUBLISHED[b], "*", color=colour, ms=10)
    left.set(xlabel="epoch", ylabel="‖c∇²L‖ (stars: published)", ylim=0)
    right.set(xlabel="epoch", ylabel="top Hessian eigenvalue λ₁", ylim=0)
    plotting.legend(right)
    plotting.save(fig, settings.out / "epoch_curvature")
