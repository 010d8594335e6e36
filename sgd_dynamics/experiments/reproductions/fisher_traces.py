"""Beneventano, Theorem 4: the empirical Fisher against the Hessian.

The theorem equates the two under cross-entropy once every example is classified correctly. We train
a 784-32-32-10 tanh network on 1,000 MNIST images by random reshuffling, with η = 0.05 and b = 50,
for 400 epochs and three seeds. The Hessian's trace has a standard error of at most 3%.
"""

from dataclasses import replace
from statistics import linear_regression
from typing import Any

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.callbacks import Callback, Context, FisherTrace
from sgd_dynamics.experiments.analysis.seeds import over_seeds, plus_minus
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._runs import base_config, tracked
from sgd_dynamics.run import Record, Run

HESSIAN, FISHER, EMPIRICAL = "hessian/trace", "fisher/trace", "empirical_fisher/trace"
LABELS = {HESSIAN: "Hessian", FISHER: "Fisher", EMPIRICAL: "empirical Fisher"}
TRACE_ERROR = 0.03
# Two traces count as equal within this share.
TOLERANCE = 0.1


def run(settings: Settings) -> list[Claim]:
    if settings.quick:
        sizes = {"train_size": 50, "width": 8, "epochs": 120, "every": 40}
        base, seeds = base_config(settings, "digits", **sizes, lr=1.0, batch_size=50), 1
    else:
        sizes = {"train_size": 1000, "width": 32, "epochs": 400, "every": 200}
        base, seeds = base_config(settings, "mnist", **sizes, lr=0.05, batch_size=50), 3
    data = load_data(base, settings.device)
    callbacks: list[Callback] = [FisherTrace(), _hessian_trace]
    runs = [
        tracked(settings, f"seed-{seed}", replace(base, seed=seed), data, callbacks)
        for seed in range(settings.seed, settings.seed + seeds)
    ]
    _plot(runs, settings)
    return _claims(runs)


def _claims(runs: list[Run]) -> list[Claim]:
    fitted = [[record for record in one.records if record["train/accuracy"] == 1] for one in runs]
    published = "With every example classified correctly, the empirical Fisher is the Hessian."
    if not all(fitted):
        return [Claim(published, "Training accuracy did not reach 100% in every run.", None)]
    return [
        _equality(published, fitted, EMPIRICAL),
        _equality("The same for the Fisher with labels drawn from the model.", fitted, FISHER),
        Claim(
            "From then on, the Hessian and the empirical Fisher fall together.",
            "Exponent of each trace in the training loss, after 100%: "
            + "; ".join(f"{LABELS[key]} {plus_minus(_exponents(fitted, key))}" for key in LABELS)
            + ". An example with error probability ε adds about ε to the first two and ε² to the "
            "third.",
            _same_exponent(fitted),
        ),
    ]


def _hessian_trace(context: Context) -> dict[str, Any]:
    return {HESSIAN: context.hessian.trace(tol=TRACE_ERROR)}


def _equality(published: str, fitted: list[list[Record]], key: str) -> Claim:
    ratios = [[record[key] / record[HESSIAN] for record in records] for records in fitted]
    first, last = [one[0] for one in ratios], [one[-1] for one in ratios]
    epochs = plus_minus(records[0]["epoch"] for records in fitted)
    return Claim(
        published,
        f"Its trace over the Hessian's is {plus_minus(first)} when accuracy is first seen at 100% "
        f"(epoch {epochs}), and {plus_minus(last)} at the end.",
        all(abs(np.mean(values) - 1) <= TOLERANCE for values in (first, last)),
    )


def _exponents(fitted: list[list[Record]], key: str) -> list[float]:
    """For each run with two records or more, the slope of ln `key` against ln loss."""
    points = [[(record["probe/loss"], record[key]) for record in records] for records in fitted]
    return [linear_regression(*np.log(one).T).slope for one in points if len(one) > 1]


def _same_exponent(fitted: list[list[Record]]) -> bool | None:
    hessian, empirical = _exponents(fitted, HESSIAN), _exponents(fitted, EMPIRICAL)
    return bool(abs(np.mean(empirical) / np.mean(hessian) - 1) <= TOLERANCE) if hessian else None


def _plot(runs: list[Run], settings: Settings) -> None:
    fig, (left, right) = plotting.figure(1, 2, sharex=True)
    steps_per_epoch = runs[0].setting.steps_per_epoch
    for key, label in LABELS.items():
        steps, mean, deviation = over_seeds(runs, key)
        style = "--" if key == FISHER else "-"
        plotting.band(left, steps / steps_per_epoch, mean, deviation, label=label, linestyle=style)
    steps, mean, deviation = over_seeds(runs, "train/accuracy")
    plotting.band(right, steps / steps_per_epoch, mean, deviation, color=plotting.BLACK)
    for step in steps[mean == 1][:1]:
        for ax in (left, right):
            line = {"color": plotting.GREY, "linestyle": ":", "label": "100% in every seed"}
            ax.axvline(step / steps_per_epoch, **line)
    left.set(xlabel="epoch", ylabel="trace", yscale="log")
    right.set(xlabel="epoch", ylabel="training accuracy")
    plotting.legend(left)
    plotting.save(fig, settings.out / "fisher_traces")
