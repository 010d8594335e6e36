"""A chart as a plotly figure, which a reader can zoom and hover."""

import math
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.charts.chart import Chart, Series

_DASHES = {"-": "solid", "--": "dash", ":": "dot", "-.": "dashdot"}
_SYMBOLS = {"o": "circle", "s": "square", "^": "triangle-up", "D": "diamond", "*": "star"}
_AXIS = {"gridcolor": "#e8e8e8", "linecolor": "#444", "zeroline": False, "automargin": True}


def plotly_figure(chart: Chart) -> dict[str, Any]:
    """The `data` and `layout` that plotly.js draws."""
    traces = [trace for series in chart.series for trace in _traces(chart, series)]
    for event in chart.events:
        line = {"color": event.colour, "dash": "dot"}
        place = {"x": [event.x] * 2, "y": [0, 1], "yaxis": "y2", "mode": "lines", "line": line}
        traces.append(_named(event.label, "%{x}") | place)
    listed = set()
    for trace in traces:
        trace.setdefault("showlegend", trace["name"] not in listed)
        if trace["showlegend"]:
            listed.add(trace["name"])
    height = 120 + 36 * len(chart.rows) if chart.rows else 360
    layout: dict[str, Any] = {
        "height": height + 20 * min(len(listed) // 2, 8),
        "margin": {"l": 60, "r": 10, "t": 28, "b": 45},
        "font": {"family": "system-ui, sans-serif"},
        "xaxis": _axis(chart.xlabel, chart.log_x, chart.x_range),
        "yaxis": _axis(chart.ylabel, chart.logarithmic, chart.y_range),
        # For what spans the chart's height, or sits at its top, at any zoom.
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        "showlegend": True,
        "hoverlabel": {"namelength": -1},
    }
    if not (chart.values < 0).any():
        layout["yaxis"]["rangemode"] = "nonnegative"
    if chart.level is not None:
        ends = {"xref": "paper", "x0": 0, "x1": 1, "y0": chart.level, "y1": chart.level}
        layout["shapes"] = [{"type": "line", "line": {"color": plotting.GREY, "width": 1}, **ends}]
    if rows := list(map(_text, chart.rows)):
        ticks = {"tickvals": list(range(len(rows))), "ticktext": rows}
        layout["yaxis"] = _AXIS | ticks | {"range": [len(rows) - 0.5, -0.5]}
    return {"data": traces, "layout": layout}


def _traces(chart: Chart, series: Series) -> Iterator[dict[str, Any]]:
    x, y, colour = _numbers(series.x), _numbers(series.y), series.colour
    trace = _named(series.label, "%{x}" if chart.rows else "%{x}: %{y:.4g}")
    trace.update(x=x, y=y)
    if series.kind == "span":
        yield trace | {"mode": "lines", "line": {"color": colour, "width": 24}, "opacity": 0.35}
        return
    if series.kind == "gap":
        crosses = {"mode": "markers", "marker": {"color": colour, "symbol": "x"}, "yaxis": "y2"}
        yield _named(series.label, "%{x}") | {"x": x, "y": [0.97] * len(x)} | crosses
        return
    if bounds := chart.bounds(series):
        low, high = bounds
        trace["customdata"] = _numbers(np.stack([series.low, series.high], 1))  # type: ignore[list-item]
        trace["hovertemplate"] += " (%{customdata[0]:.4g} to %{customdata[1]:.4g})"
        if series.marker:
            above, below = (_numbers(abs(end - np.asarray(series.y))) for end in (high, low))
            trace["error_y"] = {"array": above, "arrayminus": below, "color": colour, "width": 0}
        else:
            outline = {"x": x + x[::-1], "y": _numbers(high) + _numbers(low)[::-1], "mode": "none"}
            shade = {"fill": "toself", "fillcolor": colour, "opacity": 0.2, "showlegend": False}
            yield _named(series.label, "") | outline | shade | {"hoverinfo": "skip"}
    if series.of is not None:
        trace["text"] = [_text(series.of)] * len(x)
        trace["hovertemplate"] = "%{text}, " + trace["hovertemplate"]
    modes = ["lines"] * bool(series.dash) + ["markers"] * bool(series.marker or len(x) == 1)
    symbol = _SYMBOLS.get(series.marker or "o", "circle")
    yield trace | {
        "mode": "+".join(modes),
        "line": {"color": colour, "dash": _DASHES.get(series.dash, "solid")},
        "marker": {"color": colour, "symbol": symbol, "size": 12 if symbol == "star" else 8},
    }


def _named(label: str, hover: str) -> dict[str, Any]:
    return {"name": _text(label), "legendgroup": _text(label), "hovertemplate": hover}


def _axis(label: str, logarithmic: bool, limits: tuple[float, float] | None) -> dict[str, Any]:
    axis: dict[str, Any] = _AXIS | {"title": {"text": _text(label)}, "exponentformat": "e"}
    if logarithmic:
        axis |= {"type": "log", "minorloglabels": "complete", "nticks": 6}
    if limits:
        axis["range"] = [math.log10(end) if logarithmic else end for end in limits]
    return axis


def _numbers(values: Any) -> list[Any]:
    """JSON has no NaN."""
    array = np.asarray(values, dtype=float)
    return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]


def _text(text: str) -> str:
    """plotly reads tags, links and %{fields} in a label."""
    return escape(text, quote=False).replace("%{", "&#37;{")
