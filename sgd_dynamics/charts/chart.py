"""What a chart shows, apart from how it is drawn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

_LOG_SPAN = 30


@dataclass(frozen=True)
class Series:
    """Values `y` against `x`, with their uncertainty from `low` to `high`.

    `dash` and `marker` are spelt as in matplotlib, and a `dash` of "" draws no line. The
    uncertainty is a band, or bars if there is a marker. A "span" is one thick bar from x[0] to
    x[1]. A "gap" is a cross at the top of the chart for each x that has no value. `of` is the label
    of the curve that these points mark.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    colour: str
    dash: str = "-"
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    marker: str | None = None
    kind: Literal["values", "span", "gap"] = "values"
    of: str | None = None


@dataclass(frozen=True)
class Event:
    """A vertical line at `x`."""

    label: str
    x: float
    colour: str


@dataclass(frozen=True)
class Chart:
    """One panel. `reading` tells a newcomer how to read it.

    `log_y` of None is a logarithmic axis where positive curves span over a factor of 30. `level` is
    a horizontal line. `rows` names the values 0, 1, … of y, from the top down. `note` is what
    the legend leaves unsaid, and goes under the panel.
    """

    title: str
    reading: str
    series: Sequence[Series]
    ylabel: str = ""
    xlabel: str = "step"
    log_y: bool | None = None
    log_x: bool = False
    level: float | None = None
    events: Sequence[Event] = ()
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    rows: Sequence[str] = ()
    note: str = ""

    @property
    def values(self) -> np.ndarray:
        """The finite values of all series."""
        values = np.concatenate([[], *(np.asarray(one.y, dtype=float) for one in self.series)])
        return values[np.isfinite(values)]

    @property
    def logarithmic(self) -> bool:
        if self.log_y is not None:
            return self.log_y
        values = self.values
        return bool(len(values) and 0 < values.min() < values.max() / _LOG_SPAN)

    def bounds(self, series: Series) -> tuple[np.ndarray, np.ndarray] | None:
        """The uncertainty of `series`, if it has any, kept above zero on a logarithmic axis."""
        if (
            series.low is None
            or series.high is None
            or np.array_equal(series.low, series.high, equal_nan=True)
        ):
            return None
        low, high = np.asarray(series.low, dtype=float), np.asarray(series.high, dtype=float)
        if self.logarithmic:
            low = np.maximum(low, self.values[self.values > 0].min(initial=np.inf) / 2)
        return low, high


def choose(charts: Mapping[str, Chart], names: Iterable[str] | None) -> list[Chart]:
    """The charts called `names`, in that order. None is all of them."""
    chosen = [names] if isinstance(names, str) else list(charts if names is None else names)
    if not charts:
        raise ValueError("There is no finite measurement to plot yet.")
    if not chosen or not charts.keys() >= set(chosen):
        raise ValueError(f"The panels here are {', '.join(charts)}, not {chosen}.")
    return [charts[name] for name in chosen]
