"""What a run's charts show, and the marks for its events that other figures share."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any, cast

import numpy as np

from sgd_dynamics.charts import Chart, Event, Series
from sgd_dynamics.plotting import BLACK, BLUE, GREY, PALETTE, PURPLE, SKY, VERMILION
from sgd_dynamics.run.history import History, legible
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.spikes import BRIEF, LEAP, leap_of_rate
from sgd_dynamics.stability.events import CONFIRMED, CRITERIA, EVENTS
from sgd_dynamics.stability.readings import Reading

EVENT_MARKERS = {
    "proposition_8": "o",
    "edge_of_stability": "s",
    "break_even": "^",
    "stochastic_edge": "D",
}
EVENT_COLOURS = dict(zip(EVENTS, PALETTE, strict=False))
# A peak this far above a chart's usual height would flatten the rest on a linear axis.
SPIKY = 8
# A curve of so few points shows them, or the lines between would pass for measurements.
SPARSE = 15
NEGLIGIBLE = 1e-8


def run_charts(judged: Judgement) -> dict[str, Chart]:
    """For a run's summary, the charts that have something to show, by name."""
    seen = [(event, step) for event, step in judged.events.items() if step is not None]
    if judged.setting.full_batch:
        seen = [(event, step) for event, step in seen if event == "edge_of_stability"]
    events = [Event(EVENTS[event], step, EVENT_COLOURS[event]) for event, step in seen]
    leapt = any(map(leap_of_rate, judged.run.spikes))
    spikes = "Spike" + " (measurements are not joined across a leap of the rate)" * leapt
    events += [Event(spikes, spike.step, PURPLE) for spike in judged.run.spikes]
    steps = [*judged.at, *(row["step"] for row in judged.run.watched[-1:])]
    first, last = min(steps, default=0), max(steps, default=0)
    margin = 0.03 * (last - first) or 1
    shared: dict[str, Any] = {"events": events, "x_range": (first - margin, last + margin)}
    charts = {}
    for name, title, reading, series in _contents(judged.run):
        if series:
            level = 1 if name == "ratios" else None
            # Ratios and rates that start near 0 are read against their top, on a linear axis.
            usual = False if name in ("ratios", "rate", "accuracy") else None
            log_y = _has_spike(series, level or 0) or usual
            chart = Chart(title, reading, series, log_y=log_y, level=level, **shared)
            charts[name] = _above_zero(chart)
    return charts


def _above_zero(chart: Chart) -> Chart:
    """In a dead network a value is zero but for rounding, and would flatten a logarithmic axis."""
    values = chart.values
    if not chart.logarithmic or values.min() > NEGLIGIBLE * np.median(values):
        return chart
    kept = values[values > NEGLIGIBLE * np.median(values)]
    return replace(chart, y_range=(kept.min() / 10, 2 * kept.max()))


def _contents(run: History) -> Iterator[tuple[str, str, str, list[Series]]]:
    yield (
        "sharpness",
        "Sharpness",
        "Sharpness is the loss's steepest curvature. Where it reaches the orange limit, steps "
        "overshoot along that direction: the edge of stability. Any blue curves are the levels of "
        "Proposition 8. Bands and bars are one standard error, and lines break where the "
        "learning rate leapt.",
        _sharpness(run),
    )
    ratios = [(key, EVENTS[event], EVENT_COLOURS[event]) for event, (key, _) in CRITERIA.items()]
    if run.setting.full_batch:  # Without noise, the others are the edge of stability again.
        ratios = [one for one in ratios if one[0] == CRITERIA["edge_of_stability"][0]]
    yield (
        "ratios",
        "Criteria (each is met at 1)",
        "Each criterion is met where its ratio stays at 1. A ratio below 1 is not headroom for the "
        "learning rate, since sharpness adapts to it. Where the grey curve is at 1, a step no "
        "longer lowers the loss.",
        _curve([*filter(legible, run.step_probes())], "Step length (at 1 it gains nothing)", GREY)
        + _series(run, *ratios),
    )
    traces = (
        ("hessian/trace", "Hessian", GREY),
        ("fisher/trace", "curvature (Fisher trace)", BLACK),
        ("empirical_fisher/trace", "squared gradients (empirical Fisher)", PURPLE),
    )
    yield (
        "traces",
        "Total curvature and noise",
        "A trace sums over all directions. The Fisher's is the total curvature, and the gradient "
        "covariance's is how much the examples' gradients disagree.",
        _series(run, *traces)
        + _series(run, ("covariance/trace", "noise (gradient covariance)", SKY), dash="--"),
    )
    losses = (
        ("steps/loss_max", "the steps' highest batch loss", SKY),
        ("probe/loss", "training set, at measurements", BLACK),
        ("test/loss", "test", PURPLE),
    )
    yield (
        "loss",
        "Loss",
        "The loss should fall. A leap that lasts a few steps is a spike.",
        _series(run, *losses),
    )
    yield (
        "rate",
        "Learning rate η",
        "The limit moves against the learning rate: half the rate doubles it.",
        _series(run, ("steps/lr_max", "highest in each window", BLACK))
        or _series(run, ("lr", "at each measurement", BLACK)),
    )
    yield (
        "accuracy",
        "Accuracy",
        "The share of examples that the model classifies rightly.",
        _series(run, ("train/accuracy", "training", BLACK), ("test/accuracy", "test", PURPLE)),
    )


def _sharpness(run: History) -> list[Series]:
    """The threshold is for the sharpness that the optimizer sees, which need not be λ₁."""
    sharpness, setting = run.series("stability/sharpness"), run.setting
    if sharpness[0] and sharpness != run.series("hessian/lambda_1"):
        label = "preconditioned" if setting.update == "adaptive" else "sharpness"
        series = _series(run, ("stability/sharpness", label, BLACK))
    else:
        series = _series(
            run, ("hessian/lambda_1", "sharpness λ₁", BLACK), ("hessian/lambda_2", "next λ₂", GREY)
        )
    formula = setting.formula or ("2/η" if setting.update == "plain" else "")
    clipped = " / clipping factor" if formula and any(run.series("steps/clipped")[1]) else ""
    threshold = f"stability limit {formula}{clipped}".rstrip()
    threshold += " (β is momentum)" * ("β" in formula)
    series += _limit(run, "stability/threshold", threshold, VERMILION)
    if run.series("prop8/threshold")[0]:
        inverse = "(1 − β)/η" if setting.update == "momentum" else "1/η"
        level = _series(run, ("prop8/threshold", f"Proposition 8's level {inverse} + α", BLUE))
        if any(map(leap_of_rate, run.spikes)):  # It leaps too, by more than is known.
            level = [replace(one, dash="", marker=one.marker or ".") for one in level]
        series += level
        series += _limit(run, "stability/inverse_lr", inverse, SKY)
    return series


def _limit(run: History, key: str, label: str, colour: str) -> list[Series]:
    """A level that is inverse to the learning rate, which is known between measurements too."""
    rows = [row for row in run.records if row.get(key, 0) * row.get("lr", 0) > 0]
    rates = {row["step"]: row["steps/lr_max"] for row in run.watched if row.get("steps/lr_max")}
    if not (rows and rates):
        return _series(run, (key, label, colour), dash="--")
    rates |= {row["step"]: row["lr"] for row in rows}
    x = np.array(sorted(step for step in rates if step >= rows[0]["step"]))
    gains = np.interp(x, [row["step"] for row in rows], [row[key] * row["lr"] for row in rows])
    return [Series(label, x, gains / [rates[step] for step in x], colour, dash="--")]


def _series(run: History, *lines: tuple[str, str, str], dash: str = "-") -> list[Series]:
    """A curve for each (key, label, colour) that was measured, and points for confirmations."""
    series = []
    for key, label, colour in lines:
        found = run.readings(key)
        marker = "." if dash == "-" and len(found) <= SPARSE else None
        found = _broken_at_leaps(found, run) if len(found) <= SPARSE else found
        series += _curve(found, label, colour, dash=dash, marker=marker)
        if dash == "-":
            confirmed = run.readings(CONFIRMED + key)
            series += _curve(confirmed, "on more examples", colour, dash="", marker="o", of=label)
    return series


def _broken_at_leaps(found: list[Reading], run: History) -> list[Reading]:
    """A line across a leap of the rate would show its sudden effect as a slow change."""
    leaps = [spike for spike in run.spikes if leap_of_rate(spike)]
    breaks = {spike.step - 0.5 for spike in leaps}
    for spike, record in itertools.product(leaps, run.records):  # One may fall inside the leap.
        inside = 0 <= record["step"] - spike.step <= BRIEF
        if inside and record.get("lr", 0) > LEAP * spike.lr_before:
            breaks.add(record["step"] + 0.5)
    inner = [step for step in breaks if found and found[0].step < step < found[-1].step]
    gaps = [Reading(cast(int, step), math.nan, math.nan) for step in inner]
    return sorted([*gaps, *found], key=lambda one: one.step)


def _curve(found: list[Reading], label: str, colour: str, **style: Any) -> list[Series]:
    if not found:
        return []
    x, y, error = np.transpose(found)
    return [Series(label, x, y, colour, low=y - error, high=y + error, **style)]


def _has_spike(series: list[Series], level: float) -> bool:
    """Whether a logarithmic axis is called for, and would lose no more than a few small values."""
    curves = [y[np.isfinite(y)] for y in (np.asarray(one.y) for one in series)]
    values, usual = np.concatenate(curves), max(level, *map(median, curves))
    positive = values.min() >= -level and np.mean(values > 0) > 0.8
    return bool(positive and values.max() > SPIKY * usual)
