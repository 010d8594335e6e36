"""Means and spreads over runs that differ only in their seed."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from sgd_dynamics.run import Run


class Curve(NamedTuple):
    """One key over steps: its mean and standard deviation over runs, which is 0 for one run."""

    steps: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


def over_seeds(runs: Sequence[Run], key: str) -> Curve:
    """`key` at the steps where every run has it, so that no mean is over the survivors alone."""
    series = [dict(zip(*_series(run, key), strict=True)) for run in runs]
    steps = sorted(set(series[0]).intersection(*series[1:]))
    values = np.array([[one[step] for step in steps] for one in series])
    deviation = values.std(0, ddof=1) if len(runs) > 1 else np.zeros(len(steps))
    return Curve(np.array(steps, dtype=int), values.mean(0), deviation)


def late_means(runs: Sequence[Run], key: str) -> list[float]:
    """Each run's mean of `key` over the last quarter of its steps."""
    means = []
    for run in runs:
        start = 0.75 * run.records[-1]["step"]
        if late := [value for step, value in zip(*_series(run, key), strict=True) if step >= start]:
            means.append(fmean(late))
    return means


def _series(run: Run, key: str) -> tuple[list[int], list[float]]:
    """A flow averages out GD's oscillation, and logs the loss with that oscillation put back."""
    predicted = run.series("flow/loss")
    return predicted if key == "probe/loss" and predicted[0] else run.series(key)


def plus_minus(values: Iterable[float]) -> str:
    """The mean ± the standard deviation, as text."""
    values = list(values)
    if not values:
        return "none"
    if len(values) == 1:
        return number(values[0])
    return f"{number(fmean(values))} ± {number(stdev(values), digits=2)}"


def number(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, with no exponent for large values."""
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"
