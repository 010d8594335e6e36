"""Charts of when events came: twin by twin in a comparison, and against η/b in a sweep."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.charts import Chart, Series
from sgd_dynamics.experiments.analysis.curves import colours
from sgd_dynamics.experiments.analysis.groups import Group
from sgd_dynamics.experiments.analysis.parting import OBSERVED_TITLE
from sgd_dynamics.run import Summary
from sgd_dynamics.run.plot import EVENT_COLOURS, EVENT_MARKERS
from sgd_dynamics.stability import EVENTS, Finding

Value = Callable[[Summary], float | None]
_POINTS = " A point is the median over seeds, a bar their range, and a cross a seed with no value."


def timeline(groups: Sequence[Group], partings: Mapping[str, Finding]) -> Chart:
    """A row for each twin: the interval in which it parted from GD, and each seed's events."""
    series = []
    for row, group in enumerate(groups):
        parting = partings.get(group.label)
        if parting and parting.step is not None:
            ends = [parting.after or 0, parting.step]
            series.append(Series(OBSERVED_TITLE, ends, [row, row], plotting.GREY, kind="span"))
        for offset, event in zip(np.linspace(-0.27, 0.27, len(EVENTS)), EVENTS, strict=True):
            if steps := group.seen_steps(event):
                y, colour = [row + offset] * len(steps), EVENT_COLOURS[event]
                marker = EVENT_MARKERS[event]
                series.append(Series(EVENTS[event], steps, y, colour, "", marker=marker))
    last = max(run.records[-1]["step"] for group in groups for run in group.runs)
    reading = (
        "A grey bar spans the steps between which a run parted from gradient descent. A mark is "
        "the step at which one seed met a criterion, so a mark near the bar foretold the parting."
    )
    return Chart(
        "When each twin left GD's path",
        reading if series else "This is empty, since no run was seen to part or meet a criterion.",
        series,
        log_y=False,
        x_range=(-0.02 * last, 1.02 * last or 1),
        rows=[group.label for group in groups],
    )


def against_lr_over_batch(groups: Sequence[Group]) -> list[Chart]:
    """The step of each event that some run saw, and the plateau of sharpness."""
    panels: dict[str, tuple[str, str, Value]] = {
        title: ("step", "The step at which this was first met.", partial(_step, event))
        for event, title in EVENTS.items()
    }
    panels["Plateau"] = (
        "sharpness",
        "The level at which sharpness stopped rising.",
        lambda summary: getattr(summary.plateau, "sharpness", None),
    )
    panels["Plateau over the threshold"] = (
        "ratio",
        "That level as a share of the stability threshold: 1 is the edge of stability.",
        lambda summary: getattr(summary.plateau, "ratio", None),
    )
    groups = [group for group in groups if group.lr_over_batch > 0]
    families, places = _families(groups), [group.lr_over_batch for group in groups]
    charts = []
    for title, (unit, reading, value) in panels.items():
        styled = zip(families.items(), colours(len(families)), strict=True)
        series = [one for family, colour in styled for one in _medians(*family, colour, value)]
        chart = Chart(title, reading + _POINTS, series, unit, "rate over batch size, η/b")
        if len(chart.values):
            top = np.nanmax(np.concatenate([np.ravel(one.high or []) for one in series]))
            across = (min(places) / 1.3, max(places) * 1.3)
            limits = {"x_range": across, "y_range": (0, 1.15 * top or 1)}
            charts.append(replace(chart, log_x=True, log_y=False, **limits))  # type: ignore[arg-type]
    return charts


def _step(event: str, summary: Summary) -> int | None:
    return summary.events[event]


def _families(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The groups to join with a line: those that differ in b alone, or in η if no b is swept."""
    swept = "batch_size" if any("batch_size" in group.options for group in groups) else "lr"
    families: dict[str, list[Group]] = {}
    for group in sorted(groups, key=lambda group: group.lr_over_batch):
        others = [f"{key}={value}" for key, value in group.options.items() if key != swept]
        name = (", ".join(others) or "median over seeds") if swept in group.options else group.label
        families.setdefault(name, []).append(group)
    return dict(sorted(families.items()))


def _medians(name: str, family: Sequence[Group], colour: str, value: Value) -> Iterator[Series]:
    x, spans, gaps = [group.lr_over_batch for group in family], [], []
    for group in family:
        known = [found for found in map(value, group.summaries) if found is not None]
        spans.append(np.quantile(known or [np.nan], [0, 0.5, 1]))
        gaps += [group.lr_over_batch] * (len(known) < len(group.runs))
    low, median, high = np.transpose(spans).tolist()
    yield Series(name, x, median, colour, low=low, high=high, marker="o")
    if gaps:
        yield Series("none in some seed", gaps, [], colour, kind="gap")
