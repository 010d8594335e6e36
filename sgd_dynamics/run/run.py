"""What was measured in one run, whether it is in memory or was read from a folder."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sgd_dynamics.charts import choose, draw, embedded, page
from sgd_dynamics.run.history import History
from sgd_dynamics.run.plot import run_charts
from sgd_dynamics.run.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Run(History):
    """A run's `History`, with its verdict, its figure and its table."""

    def summary(self) -> Summary:
        """The events and the plateau; printing it gives the verdict."""
        return Summary(self)

    def plot(
        self, panels: Sequence[str] | None = None, size: tuple[float, float] | None = None
    ) -> "Figure":
        """The run's curves, with its events and standard errors.

        `panels` picks among "loss", "sharpness", "rate", "accuracy", "ratios" and "traces"; the
        default is all that have something to show. "step", the step probe, is drawn only if named.
        `size` is the width and height in inches, and leaves out the notes under the panels. With
        neither, the verdict's headline is the title.
        """
        summary = self.summary()
        title = summary.verdict.headline if panels is None and size is None else ""
        charts = run_charts(summary, extras=panels is not None)
        return draw(choose(charts, panels), size, title=title)

    def _repr_html_(self) -> str:
        """In a notebook, a run shows its verdict and its charts."""
        summary = self.summary()
        return embedded(page("Run", str(summary), list(run_charts(summary).values())))

    def to_dataframe(self) -> "DataFrame":
        """The records, one row each. A key that a record lacks is NaN."""
        import pandas as pd

        return pd.DataFrame(self.records)
