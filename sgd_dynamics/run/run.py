"""What was measured in one run, whether it is in memory or was read from a folder."""

from typing import TYPE_CHECKING

from sgd_dynamics.run.history import History
from sgd_dynamics.run.plot import plot_run
from sgd_dynamics.run.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Run(History):
    """A run's `History`, with its verdict, its figure and its table."""

    def summary(self) -> Summary:
        """The events and the plateau; printing it gives the verdict."""
        return Summary(self.setting, self.records, self.outcome, [*self.doubts, *self.notes])

    def plot(self) -> "Figure":
        """Sharpness, the criteria, the traces and the loss, with events and standard errors."""
        return plot_run(self, self.summary().events)

    def to_dataframe(self) -> "DataFrame":
        """The records, one row each. A key that a record lacks is NaN."""
        import pandas as pd

        return pd.DataFrame(self.records)
