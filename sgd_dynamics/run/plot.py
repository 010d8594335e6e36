"""What a run's charts show, and the marks for its events that other figures share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from sgd_dynamics.charts import Chart, Event, Series
from sgd_dynamics.plotting import BLACK, BLUE, GREY, PALETTE, PURPLE, SKY, VERMILION
from sgd_dynamics.run.curves import SPARSE, curve, curves, limit_curve
from sgd_dynamics.run.history import History, legible
from sgd_dynamics.run.verdict.criteria import obstacle
from sgd_dynamics.run.verdict.details import NO_IMPROVEMENT
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.regime import FAR_PAST, regime
from sgd_dynamics.run.verdict.spikes import leap_of_rate
from sgd_dynamics.stability.events import CRITERIA, EVENTS

EVENT_MARKERS = {
    "proposition_8": "o",
    "edge_of_stability": "s",
    "break_even": "^",
    "stochastic_edge": "D",
}
EVENT_COLOURS = dict(zip(EVENTS, PALETTE, strict=False))
# A peak this far above a chart's usual height would flatten the rest on a linear axis.
SPIKY = 8
NEGLIGIBLE = 1e-8
_SYMBOLS = {
    "η": "learning rate",
    "β": "momentum",
    "μ": "momentum",
    "d": "dampening",
    "w": "weight decay",
}


def run_charts(judged: Judgement, extras: bool = False) -> dict[str, Chart]:
    """For a run's summary, the charts that have something to show, by name.

    `extras` adds those that are drawn only on request.
    """
    events = [*_events(judged)]
    steps = sorted([*judged.at, *(row["step"] for row in judged.run.watched)])
    first, last = min(steps, default=0), max(steps, default=0)
    if overflow := judged.overflow:
        events.append(Event("The loss is no longer finite", overflow[1], GREY))
        last = next((step for step in steps if step > overflow[1]), last)
    margin = 0.03 * (last - first) or 1
    shared: dict[str, Any] = {"events": events, "x_range": (first - margin, last + margin)}
    charts = {}
    for name, chart in _contents(judged, extras):
        if chart.series:
            # Ratios and rates that start near 0 are read against their top, on a linear axis.
            usual = False if name in ("ratios", "step", "rate", "accuracy") else None
            log_y = _has_spike(chart.series, chart.level or 0) or usual
            if (judged.wrecked or judged.damaged) and name in ("sharpness", "ratios", "traces"):
                chart = replace(chart, note=f"{NO_IMPROVEMENT} {chart.note}".strip())
            chart = _above_zero(replace(chart, log_y=log_y, **shared))
            charts[name] = _from_zero(chart) if name == "sharpness" else chart
    return charts


def _events(judged: Judgement) -> Iterator[Event]:
    """What the verdict names, by the same names."""
    for event, step in judged.events.items():
        noiseless = judged.setting.full_batch and event != "edge_of_stability"
        if step is not None and not (noiseless or (obstacle(judged) and event == "proposition_8")):
            yield Event(EVENTS[event], step, EVENT_COLOURS[event])
    gaps = " (measurements are not joined across a leap of the rate)"
    gaps *= any(map(leap_of_rate, judged.run.spikes))
    if onset := judged.onset:
        name = "The loss begins to climb" if judged.diverged else "Collapse: the loss surges"
        yield Event(name + gaps, onset.step, BLACK)
    elif judged.collapsed:
        yield Event("Collapse: the loss has surged" + gaps, judged.surge or 0, BLACK)
    spikes = (spike for spike in judged.spikes if spike != onset)
    yield from (
        Event("Spike" + gaps * (not (onset or judged.collapsed)), spike.step, PURPLE)
        for spike in spikes
    )


def _above_zero(chart: Chart) -> Chart:
    """In a dead network a value is zero but for rounding, and would flatten a logarithmic axis."""
    values = chart.values
    # After a blow-up the median is huge, and it is the start that sets the scale.
    starts = [start for one in chart.series if (start := np.asarray(one.y)[0]) > 0]
    floor = NEGLIGIBLE * min([np.median(values), *starts])
    if not chart.logarithmic or values.min() > floor:
        return chart
    kept = values[values > floor]
    return replace(chart, y_range=(kept.min() / 10, 2 * kept.max()))


def _from_zero(chart: Chart) -> Chart:
    """An axis that fits the curves would make a few percent over the limit look like a runaway."""
    if chart.logarithmic or chart.values.min() <= 0:
        return chart
    tops = np.concatenate(
        [np.asarray(one.y if one.high is None else one.high) for one in chart.series]
    )
    top = tops[np.isfinite(tops)].max(initial=chart.values.max())
    return replace(chart, y_range=(0, 1.1 * top))


def _contents(judged: Judgement, extras: bool) -> Iterator[tuple[str, Chart]]:
    run = judged.run
    at_edge = regime(judged).at_edge and not (judged.wrecked or judged.badly_mixed)
    yield "loss", _loss(judged, at_edge)
    yield "sharpness", _sharpness(run, at_edge and not judged.bounded_steps)
    yield "rate", _rate(run)
    shares = curves(run, ("train/accuracy", "training", BLACK), ("test/accuracy", "test", PURPLE))
    reading = "The share of examples that the model classifies rightly."
    yield "accuracy", Chart("Accuracy", reading, shares)
    ratios = _ratios(run)
    # Where no criterion applies, a request for the ratios gets the one ratio that there is.
    yield "ratios", _step(run) if extras and not ratios.series else ratios
    yield "traces", _traces(run)
    if extras:
        yield "step", _step(run)


def _loss(judged: Judgement, at_edge: bool) -> Chart:
    run, worst = judged.run, judged.run.readings("steps/loss_max")
    if worst and (overflow := judged.overflow):
        # A blow-up may fit in one row, which ends after it. So draw the climb from the start.
        worst[-1] = worst[-1]._replace(step=min(worst[-1].step, overflow[1] - 1))
        worst[:0] = [one for one in run.readings("probe/loss")[:1] if one.step < worst[0].step]
    marker = "." if len(worst) <= SPARSE else None
    whose = "highest" if run.setting.full_batch else "worst batch"
    series = curve(worst, f"the {whose} of every few steps", SKY, marker=marker)
    series += curves(
        run, ("probe/loss", "training set, at measurements", BLACK), ("test/loss", "test", PURPLE)
    )
    short = run.setting.short_batch and worst and not run.diverged
    note = "Unmarked blue peaks may be an epoch's short last batch." if short else ""
    note += " At the edge of stability, bumps are normal while the loss falls overall." * at_edge
    if judged.badly_mixed:
        note = "In badly mixed data, a batch's loss says little of the training set's. Shuffle it."
    elif worst and len(run.records) <= SPARSE:
        note += " Black is known only at its points, and the lines just join them."
    reading = "The loss should fall. A leap that lasts a few steps is a spike."
    return Chart("Loss", reading, series, note=note.strip())


def _rate(run: History) -> Chart:
    rates = curves(run, ("lr", "at each measurement", BLACK))
    if highest := run.readings("steps/lr_max"):  # The first row ends some steps into the run.
        start = [one for one in run.readings("lr")[:1] if one.step < highest[0].step]
        rates = curve(start + highest, "the highest of every few steps", BLACK)
    return Chart("Learning rate η", "Half the rate doubles the limit of sharpness.", rates)


def _ratios(run: History) -> Chart:
    ratios = [(key, EVENTS[event], EVENT_COLOURS[event]) for event, (key, _) in CRITERIA.items()]
    if run.setting.full_batch:  # Without noise, the others are the edge of stability again.
        ratios = [one for one in ratios if one[0] == CRITERIA["edge_of_stability"][0]]
    # With little noise these two coincide, and the upper curve must let the lower show through.
    series = curves(run, *ratios)
    for index, one in enumerate(series):
        if one.label == EVENTS["break_even"]:
            series[index] = replace(one, dash=":")
        elif one.label == EVENTS["edge_of_stability"] and one.marker:
            series[index] = replace(one, marker="s")
    note = "For every curve, reaching 1 is normal while the loss falls. A low value does not mean "
    note += "that a higher learning rate is safe. Bands are one standard error."
    return Chart(
        "Criteria (each is met near 1)",
        "Each curve is a published criterion, which the rest of the verdict explains.",
        series,
        level=1,
        note=note,
    )


def _step(run: History) -> Chart:
    series = [
        replace(one, low=np.maximum(np.asarray(one.low), np.minimum(one.y, 0)))
        for one in curve([*filter(legible, run.step_probes())], "step probe", BLACK)
    ]
    reading = "A step's length over the length that would raise the loss."
    note = "It is negative if the loss curves down, and stops where noise hides it."
    return Chart("Step length", reading, series, level=1, note=f"{reading} {note}")


def _traces(run: History) -> Chart:
    traces = (
        ("hessian/trace", "Hessian", GREY),
        ("fisher/trace", "curvature (Fisher trace)", BLACK),
        ("empirical_fisher/trace", "squared gradients (empirical Fisher)", PURPLE),
    )
    return Chart(
        "Total curvature and noise",
        "Curvature is summed here over all directions. Noise is how much the examples' gradients "
        "disagree.",
        curves(run, *traces)
        + curves(run, ("covariance/trace", "noise (gradient covariance)", SKY), dash="--"),
        note="No level is good or bad in itself. Use these to compare runs that reach a similar "
        "loss.",
    )


def _sharpness(run: History, at_edge: bool) -> Chart:
    """The threshold is for the sharpness that the optimizer sees, which need not be λ₁."""
    sharpness, setting = run.series("stability/sharpness"), run.setting
    if sharpness[0] and sharpness != run.series("hessian/lambda_1"):
        label = "preconditioned" if setting.update == "adaptive" else "sharpness"
        series = curves(run, ("stability/sharpness", label, BLACK))
    else:
        series = curves(
            run,
            ("hessian/lambda_1", "sharpness λ₁", BLACK),
            ("hessian/lambda_2", "second steepest curvature λ₂", GREY),
        )
    formula = setting.formula or ("2/η" if setting.update == "plain" else "")
    clipped = " / clipping factor" if formula and any(run.series("steps/clipped")[1]) else ""
    threshold = f"stability limit {formula}{clipped}".rstrip()
    symbols = [f"{symbol} is the {name}" for symbol, name in _SYMBOLS.items() if symbol in formula]
    note = f"{', '.join(symbols)}." if symbols else ""
    if at_edge:
        note += " At the edge, sharpness is often somewhat above the limit. Worry if it stays "
        note += f"over {FAR_PAST:g} times the limit."
    series += limit_curve(run, "stability/threshold", threshold, VERMILION)
    if run.series("prop8/threshold")[0]:
        inverse = "(1 − β)/η" if setting.update == "momentum" else "1/η"
        level = curves(
            run, ("prop8/threshold", f"Proposition 8's level for λ₁, {inverse} + α", BLUE)
        )
        if any(map(leap_of_rate, run.spikes)):  # It leaps too, by more than is known.
            level = [replace(one, dash="", marker=one.marker or ".") for one in level]
        series += level
        series += limit_curve(
            run, "stability/inverse_lr", f"Proposition 8's level for λ₂, {inverse}", SKY
        )
        note += " Proposition 8's levels are for research, and need no action. α is the margin "
        note += "that it works out from each measurement."
    return Chart(
        "Sharpness",
        "Sharpness is the loss's steepest curvature. Where it reaches the orange limit, steps "
        "overshoot along that direction: the edge of stability. Bands and bars are one standard "
        "error.",
        series,
        note=note.strip(),
    )


def _has_spike(series: Sequence[Series], level: float) -> bool:
    """Whether a logarithmic axis is called for, and would lose no more than a few small values."""
    ys = [y[np.isfinite(y)] for y in (np.asarray(one.y) for one in series)]
    values, usual = np.concatenate(ys), max(level, *map(median, ys))
    positive = values.min() >= -level and np.mean(values > 0) > 0.8
    return bool(positive and values.max() > SPIKY * usual)
