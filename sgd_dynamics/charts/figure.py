"""Charts as the lettered panels of one matplotlib figure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from string import ascii_lowercase
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.charts.chart import Chart, Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL = (4.0, 3.1)
_MOST_INCHES = 100
_MOST_LABELS = 30
_NOTE_WIDTH = 60  # characters
_INCHES_PER_CHARACTER, _INCHES_PER_ROW = 0.06, 0.18


def draw(
    charts: Sequence[Chart],
    size: tuple[float, float] | None = None,
    shared_legend: bool = False,
    title: str = "",
) -> Figure:
    """A figure of `size`, its width and height in inches.

    The events' legend goes under the panels, and with `shared_legend` so does that of the curves.
    The charts' notes are left out at a given `size`, since a paper has its own captions.
    """
    if size is not None and not (len(size) == 2 and all(1 <= x <= _MOST_INCHES for x in size)):
        raise ValueError(f"The size is a width and a height of 1 to 100 inches, not {size}.")
    columns = 2 if len(charts) == 4 else min(len(charts), 3)
    rows = math.ceil(len(charts) / columns)
    panel = _PANEL if size is None else (size[0] / columns, size[1] / rows)
    notes = [fill(chart.note, _NOTE_WIDTH) if size is None else "" for chart in charts]
    panel = (panel[0], panel[1] + _INCHES_PER_ROW * max(len(one.splitlines()) for one in notes))
    fig, grid = plotting.figure(rows, columns, panel=panel, squeeze=False)
    for spare in grid.flat[len(charts) :]:
        spare.remove()
    entries: dict[str, Any] = {}
    for ax, chart, note, letter in zip(grid.flat, charts, notes, ascii_lowercase, strict=False):
        curves, events = _panel(ax, chart)
        entries = (curves if shared_legend else {}) | events | entries
        taken = 0 if shared_legend else _legend_above(ax, curves, panel[0])
        name = f"({letter}) {chart.title}" if len(charts) > 1 else chart.title
        ax.set_title(_plain(name), loc="left", fontsize=10 if panel[0] > 3 else 8, pad=6 + taken)
        ax.set_label(chart.title)
        if note:
            under = {"xycoords": (ax.transAxes, ax.xaxis.label), "textcoords": "offset points"}
            ax.annotate(note, (0, 0), (0, -3), va="top", fontsize=7.5, color="0.35", **under)
    if title:
        fig.set_figheight(fig.get_figheight() + 2 * _INCHES_PER_ROW)
        fig.suptitle(_plain(title), fontsize=13, fontweight="bold", wrap=True)
    if entries:
        order = [one.label for chart in charts for one in chart.series if one.label in entries]
        order += [event.label for chart in charts for event in chart.events]
        _legend_below(fig, {label: entries[label] for label in order}, size is None)
    return fig


def _panel(ax: Axes, chart: Chart) -> tuple[dict[str, Any], dict[str, Any]]:
    """Draw `chart`, and return what a legend shows for each series and each event."""
    entries: dict[str, Any] = {}
    events = {}
    for series in chart.series:
        entries.setdefault(series.label, _series(ax, chart, series))
    for index, event in enumerate(chart.events):
        together = [at for at, other in enumerate(chart.events) if other.x == event.x]
        dots = (2 * together.index(index), (2, max(2 * len(together) - 2, 2)))  # They interleave.
        events[event.label] = ax.axvline(event.x, color=event.colour, linestyle=dots, linewidth=1.3)
    if chart.level is not None:
        ax.axhline(chart.level, color=plotting.GREY, linewidth=0.8, zorder=1)
    ax.set(xlabel=_plain(chart.xlabel), ylabel=_plain(chart.ylabel))
    if chart.logarithmic:
        _logarithmic_y(ax)
    if chart.x_range:
        ax.set_xlim(chart.x_range)
    if chart.log_x:
        _logarithmic_x(ax)
    else:
        ax.locator_params(axis="x", nbins=5, integer=True)
    if chart.y_range:
        ax.set_ylim(chart.y_range)
    if chart.rows:
        ax.set_yticks(range(len(chart.rows)), list(map(_plain, chart.rows)))
        ax.set_ylim(len(chart.rows) - 0.5, -0.5)
    elif not len(chart.values):
        ax.set_yticks([])
        ax.text(0.5, 0.5, "in no run", ha="center", color=plotting.GREY, transform=ax.transAxes)
    return entries, events


def _series(ax: Axes, chart: Chart, series: Series) -> Any:
    from matplotlib.lines import Line2D

    x, y, colour = np.asarray(series.x), np.asarray(series.y, dtype=float), series.colour
    if series.kind == "span":
        return ax.barh(y[0], x[1] - x[0], 0.8, x[0], color=colour, alpha=0.35)
    if series.kind == "gap":
        ax.plot(x, np.full(len(x), 0.97), "x", color=colour, transform=ax.get_xaxis_transform())
        return Line2D([], [], marker="x", color=plotting.GREY, linestyle="")
    if bounds := chart.bounds(series):
        if series.marker:
            ax.vlines(x, *bounds, color=colour)
        else:
            ax.fill_between(x, *bounds, color=colour, alpha=0.2, linewidth=0)
    style: dict[str, Any] = {"linestyle": series.dash, "markersize": 5}
    style["marker"] = series.marker or ("." if len(x) == 1 else None)
    if series.of is not None:
        style |= {"markersize": 12 if series.marker == "*" else 7, "mec": "white", "zorder": 3}
    (line,) = ax.plot(x, y, color=colour, label=_plain(series.label), **style)
    return line if series.of is None else Line2D([], [], color=plotting.GREY, **style)


def _logarithmic_y(ax: Axes) -> None:
    """A short axis may hold only one power of ten."""
    from matplotlib.ticker import LogLocator

    ax.set_yscale("log")
    ax.tick_params(axis="y", which="minor", labelleft=False)
    low, high = ax.get_ylim()
    if high < 100 * low:
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")


def _logarithmic_x(ax: Axes) -> None:
    """Matplotlib's own labels collide on an x axis that spans about a decade."""
    from matplotlib.ticker import LogLocator

    ax.set_xscale("log")
    low, high = ax.get_xlim()
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    ax.xaxis.set_major_formatter("{x:.2g}")
    ax.tick_params(axis="x", which="minor", labelbottom=False)


def _legend_above(ax: Axes, entries: dict[str, Any], width: float) -> float:
    """Above its panel, a legend hides no curve. Returns its height in points."""
    if not entries:
        return 0
    labels = list(map(_plain, entries))
    columns = _columns(labels, width - 0.6)
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0, "frameon": False}
    tight = {"columnspacing": 1, "handlelength": 1.5, "labelspacing": 0.2, "ncols": columns}
    plotting.legend(ax, handles=list(entries.values()), labels=labels, **place, **tight)
    return 4 + 10 * math.ceil(len(labels) / columns)


def _columns(labels: Sequence[str], width: float) -> int:
    return max(1, int(width / (0.45 + _INCHES_PER_CHARACTER * max(map(len, labels)))))


def _legend_below(fig: Figure, entries: dict[str, Any], may_grow: bool) -> None:
    labels, handles = list(map(_plain, entries)), list(entries.values())
    if len(labels) > _MOST_LABELS:
        labels[_MOST_LABELS:] = [f"and {len(labels) - _MOST_LABELS} more"]
        handles[_MOST_LABELS:] = fig.axes[0].plot([], [], linestyle="")
    columns = _columns(labels, 0.9 * fig.get_figwidth())
    if may_grow:
        fig.set_figheight(fig.get_figheight() + _INCHES_PER_ROW * math.ceil(len(labels) / columns))
    fig.legend(
        handles, labels, loc="outside lower center", ncols=columns, fontsize=8, edgecolor="none"
    )


def _plain(text: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")
