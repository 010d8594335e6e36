"""Charts of several groups of runs against the step, with bands over seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.charts import Chart, Series
from sgd_dynamics.experiments.analysis.groups import GD_TWIN, Group
from sgd_dynamics.experiments.analysis.parting import FISHER_TRACE, OBSERVED_TITLE, SHARPNESS
from sgd_dynamics.experiments.analysis.seeds import over_seeds
from sgd_dynamics.run.plot import EVENT_MARKERS
from sgd_dynamics.stability import EVENTS, Finding

# For each panel: its key, title, axis label and how to read it.
_PANELS = {
    "sharpness": (
        SHARPNESS,
        "Sharpness",
        "top eigenvalue λ₁",
        "How steeply the loss curves in its sharpest direction. A mark is an event that most "
        "seeds saw, at its median step.",
    ),
    "fisher": (
        FISHER_TRACE,
        "Fisher trace",
        "trace",
        "The curvature summed over all directions. A lower curve is a flatter region of the loss.",
    ),
    "loss": (
        "probe/loss",
        "Loss",
        "loss",
        "The training loss on the measured examples. Where two losses differ, so may the "
        "curvature, only because one run is further along.",
    ),
    "accuracy": (
        "test/accuracy",
        "Test accuracy",
        "share correct",
        "The share of the test examples that get the right class.",
    ),
    "rate": ("lr", "Learning rate", "η", "The rate at each measured step."),
}
_CONTROL_COLOURS = (plotting.GREY, "#8C510A", "#542788", "#A6A600", "#01665E", "#E7298A")


def curve_charts(groups: Sequence[Group], partings: Mapping[str, Finding]) -> dict[str, Chart]:
    """A chart for each quantity that was measured, and in a comparison its difference from GD."""
    styled = list(zip(groups, _styles(groups), strict=True))
    seeds = any(len(group.runs) > 1 for group in groups)
    bands = f" Bands are one standard {'deviation over seeds' if seeds else 'error'}."
    charts = {}
    for name, (key, title, unit, reading) in _PANELS.items():
        lines = [_line(group, key, style, seeds) for group, style in styled]
        if lines := [line for line in lines if np.size(line.x)]:
            chart = Chart(title, reading + bands * (name != "rate"), lines, unit)
            charts[name] = _without_blow_ups(chart, groups, key)
    rates = (run.series("lr")[1] for group in groups for run in group.runs)
    if all(len(set(rate)) < 2 for rate in rates):
        charts.pop("rate", None)
    if partings:
        compared = [name for name in ("sharpness", "fisher", "loss") if name in charts]
        gaps = {name: _gap(charts[name], groups, _PANELS[name][0]) for name in compared}
        charts |= {f"{name}-gap": chart for name, chart in gaps.items() if chart}
    if chart := charts.get("sharpness"):  # type: ignore[assignment]
        by_label = {group.label: group for group in groups}
        extra = list(_threshold(groups, (chart.y_range or (0, chart.values.max()))[1]))
        for line in chart.series:
            extra += _marks(line, by_label[line.label], partings.get(line.label))
        charts["sharpness"] = replace(chart, series=[*chart.series, *extra])
    return charts


def colours(count: int) -> list[str]:
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    if count <= len(plotting.PALETTE):
        return list(plotting.PALETTE[:count])
    return list(map(to_hex, colormaps["turbo"](np.linspace(0.03, 0.97, count))))


def _line(group: Group, key: str, style: Mapping[str, Any], seeds: bool) -> Series:
    steps, mean, spread = over_seeds(group.runs, key)
    if not seeds:
        stderrs = dict(zip(*group.runs[0].series(f"{key}_stderr"), strict=True))
        spread = np.array([stderrs.get(step, 0.0) for step in steps])
    return Series(group.label, steps, mean, low=mean - spread, high=mean + spread, **style)


def _gap(chart: Chart, groups: Sequence[Group], key: str) -> Chart | None:
    """Each twin over GD, less one, in percent. Twins share their examples, and with them most of
    the standard error, so only the spread over seeds is drawn."""
    curves = {group.label: over_seeds(group.runs, key) for group in groups}
    descent, lines = curves[GD_TWIN], []
    sound = [0.0]
    for line in chart.series:
        ours = curves[line.label]
        steps, i, j = np.intersect1d(ours.steps, descent.steps, return_indices=True)
        if line.label != GD_TWIN and len(steps):
            scale = np.where(descent.mean[j] == 0, np.nan, np.abs(descent.mean[j])) / 100
            gap, spread = (ours.mean[i] - descent.mean[j]) / scale, ours.deviation[i] / scale
            lines.append(replace(line, x=steps, y=gap, low=gap - spread, high=gap + spread))
            if chart.y_range is None or ours.mean.max() <= chart.y_range[1]:
                sound += gap[np.isfinite(gap)].tolist()
    if not lines:
        return None
    reading = (
        "Zero is the full-batch run (GD), and −20 is a fifth below it. Bands are one standard "
        "deviation over seeds. The verdict counts only a clear and lasting gap in both curvatures."
    )
    limits = chart.y_range and (1.2 * min(sound) - 5, 1.2 * max(sound) + 5)
    title, unit = f"{chart.title} against GD", "difference (%)"
    return Chart(title, reading, lines, unit, log_y=False, level=0, y_range=limits)


def _marks(line: Series, group: Group, parting: Finding | None) -> Iterator[Series]:
    """The events that most seeds saw, and the observed break-even point."""
    marks = [
        (title, median_low(steps), EVENT_MARKERS[event])
        for event, title in EVENTS.items()
        if 2 * len(steps := group.seen_steps(event)) > len(group.runs)
    ]
    if parting and parting.step is not None:
        marks.append((OBSERVED_TITLE, parting.step, "*"))
    x, y = np.asarray(line.x), np.asarray(line.y)
    for title, step, marker in marks:
        if step <= x[-1]:
            height = np.interp(step, x, y)
            yield Series(title, [step], [height], line.colour, "", marker=marker, of=line.label)


def _styles(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """In a comparison each scheme has its own colour, and controls are dashed."""
    if any(group.twin != group.label for group in groups):
        return [{"colour": colour} for colour in colours(len(groups))]
    spare = iter(_CONTROL_COLOURS * len(groups))
    styles = []
    for group in groups:
        colour = plotting.SCHEME_COLOURS.get(group.label.removeprefix("epoched-")) or next(spare)
        styles.append({"colour": colour, "dash": "--" if group.is_control else "-"})
    return styles


def _threshold(groups: Sequence[Group], highest: float) -> Iterator[Series]:
    """The stability threshold, if it is one for λ₁ itself and the same for all runs."""
    runs = [run for group in groups for run in group.runs]
    if any(run.setting.update not in ("plain", "momentum") for run in runs):
        return
    known: dict[int, float] = {}
    for run in runs:
        for step, value in zip(*run.series("stability/threshold"), strict=True):
            if known.setdefault(step, value) != value:
                return
    rates = dict(zip(*runs[0].series("lr"), strict=True))
    plain = all(np.isclose(known[step] * rates[step], 2) for step in known.keys() & rates.keys())
    # Far above the curves, it would flatten them.
    if steps := sorted(step for step in known if known[step] <= 2 * highest):
        label = "stability threshold" + " 2/η" * plain
        yield Series(label, steps, [known[step] for step in steps], plotting.GREY, ":")


def _without_blow_ups(chart: Chart, groups: Sequence[Group], key: str) -> Chart:
    """Keep a diverged run from flattening the others."""
    runs = [run for group in groups for run in group.runs]
    sound = [value for run in runs if run.outcome != "diverged" for value in run.series(key)[1]]
    if sound and chart.values.max() > 10 * max(sound) > 0:
        return replace(chart, log_y=False, y_range=(min(0, *sound), 1.5 * max(sound)))
    return chart
