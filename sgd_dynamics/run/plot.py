"""A run's figure, and the marks for its events that other figures share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sgd_dynamics import plotting
from sgd_dynamics.stability import EVENTS
from sgd_dynamics.stability.events import CRITERIA

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from sgd_dynamics.run.history import History

EVENT_MARKERS = {
    "proposition_8": "o",
    "edge_of_stability": "s",
    "break_even": "^",
    "stochastic_edge": "D",
}
EVENT_COLOURS = dict(zip(EVENTS, plotting.PALETTE, strict=False))

Lines = Mapping[str, Mapping[str, Any]]
_THRESHOLD = {"label": "threshold", "color": plotting.VERMILION, "linestyle": "--"}
_EIGENVALUES: Lines = {
    "hessian/lambda_1": {"label": "λ₁", "color": plotting.BLACK},
    "hessian/lambda_2": {"label": "λ₂", "color": plotting.GREY},
}
_TRACES: Lines = {
    "hessian/trace": {"label": "Hessian", "color": plotting.GREY},
    "fisher/trace": {"label": "Fisher", "color": plotting.BLACK},
    "empirical_fisher/trace": {"label": "empirical Fisher", "color": plotting.PURPLE},
    "covariance/trace": {"label": "gradient covariance", "color": plotting.SKY, "linestyle": "--"},
}
_LOSSES: Lines = {
    "probe/loss": {"label": "measured examples", "color": plotting.BLACK},
    "test/loss": {"label": "test", "color": plotting.PURPLE},
}


def plot_run(run: History, events: Mapping[str, int | None]) -> Figure:
    """Up to four panels: sharpness, the criteria's ratios, the traces and the loss."""
    ratios = {
        key: {"label": EVENTS[event], "color": EVENT_COLOURS[event]}
        for event, (key, _) in CRITERIA.items()
    }
    candidates = {
        "sharpness": _sharpness_lines(run),
        "ratio (the edge is 1)": ratios,
        "trace": _TRACES,
        "loss": _LOSSES,
    }
    panels = {
        title: measured
        for title, lines in candidates.items()
        if (measured := {key: line for key, line in lines.items() if run.series(key)[0]})
    }
    if not panels:
        raise ValueError("This run has no finite measurement to plot yet.")
    shape = (2, 2) if len(panels) == 4 else (1, len(panels))
    fig, axes = plotting.figure(*shape, sharex=True, squeeze=False)
    for ax, (title, lines) in zip(axes.flat, panels.items(), strict=True):
        for key, line in lines.items():
            _draw(ax, run, key, line)
        _mark(ax, events)
        if ratios.keys() & lines.keys():
            ax.axhline(1, color=plotting.GREY, linewidth=0.8)
        ax.set_ylabel(title)
        fit_scale(ax)
        plotting.legend(ax)
    for ax in axes[-1]:
        ax.set_xlabel("step")
    return fig


def fit_scale(ax: Axes) -> None:
    """A logarithmic y axis where positive curves span more than a factor of 30."""
    low, high = ax.dataLim.intervaly
    if 0 < low < high / 30:
        ax.set_yscale("log")
        ax.tick_params(axis="y", which="minor", labelleft=False)


def _sharpness_lines(run: History) -> Lines:
    """The threshold is for the sharpness that the optimizer sees, which need not be λ₁."""
    sharpness = run.series("stability/sharpness")
    if sharpness[0] and sharpness != run.series("hessian/lambda_1"):
        label = "preconditioned" if run.setting.update == "adaptive" else "sharpness"
        curves: Lines = {"stability/sharpness": {"label": label, "color": plotting.BLACK}}
    else:
        curves = _EIGENVALUES
    limits: dict[str, Mapping[str, Any]] = {"stability/threshold": _THRESHOLD}
    if run.series("prop8/threshold")[0]:
        limits["prop8/threshold"] = {"label": "1/η + α", "color": plotting.BLUE, "linewidth": 1}
        limits["stability/inverse_lr"] = {"label": "1/η", "color": plotting.SKY, "linestyle": "--"}
    return {**curves, **limits}


def _draw(ax: Axes, run: History, key: str, line: Mapping[str, Any]) -> None:
    """The curve, with its standard error shaded."""
    steps, values = run.series(key)
    stderrs = dict(zip(*run.series(f"{key}_stderr"), strict=True))
    style = {"marker": "." if len(steps) == 1 else None, **line}
    plotting.band(ax, steps, values, [stderrs.get(step, 0.0) for step in steps], **style)


def _mark(ax: Axes, events: Mapping[str, int | None]) -> None:
    """A dotted line at each event, in the colour of its ratio. Those at one step interleave."""
    for index, (event, step) in enumerate(events.items()):
        if step is not None:
            dots = (1.5 * index, (1.5, 4.5))
            ax.axvline(step, color=EVENT_COLOURS[event], linestyle=dots, linewidth=1.5)
