"""The twins of one comparison, and the verdict on them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from sgd_dynamics.charts import Chart, choose, draw, embedded, page
from sgd_dynamics.experiments.analysis.conclusion import (
    BASELINE,
    criteria,
    of_comparison,
    paragraphs,
)
from sgd_dynamics.experiments.analysis.curves import curve_charts
from sgd_dynamics.experiments.analysis.events import timeline
from sgd_dynamics.experiments.analysis.groups import GD_TWIN, Group, descent_twin
from sgd_dynamics.experiments.analysis.parting import (
    FISHER_TRACE,
    MARGIN,
    OBSERVED_TITLE,
    SHARPNESS,
    find_parting,
)
from sgd_dynamics.experiments.analysis.seeds import late_means, plus_minus
from sgd_dynamics.experiments.analysis.table import run_table
from sgd_dynamics.run import Run
from sgd_dynamics.samplers import SAMPLERS
from sgd_dynamics.stability import Finding

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_LATE = {SHARPNESS: "Sharpness", FISHER_TRACE: "Fisher trace", "probe/loss": "Loss"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """`runs` maps each twin's name to its runs, one for each seed. Printing it gives the verdict.

    `margin` is the least gap, as a share of GD's value, at which two curves count as apart.
    """

    runs: dict[str, list[Run]]
    margin: float = MARGIN

    @classmethod
    def of(cls, groups: Sequence[Group], margin: float = MARGIN) -> Comparison | None:
        """The comparison that `groups` are, or None if they are anything else."""
        twins = {str(group.twin): group.runs for group in groups}
        others = [group for group in groups if group.twin != GD_TWIN]
        if len(twins) < len(groups) or not others:
            return None
        if not all(descent_twin(group, groups) for group in others):
            return None
        first = [name for name in (GD_TWIN, *SAMPLERS) if name in twins]
        return cls({name: twins[name] for name in first} | twins, margin)

    @cached_property
    def observed_break_even(self) -> dict[str, Finding]:
        """For each twin but GD: the step at which its sharpness and Fisher trace part from GD's."""
        return self.partings(GD_TWIN)

    def partings(
        self, reference: str, keys: Sequence[str] = (SHARPNESS, FISHER_TRACE)
    ) -> dict[str, Finding]:
        """Where each other twin parts from the twin `reference`, in all of `keys`."""
        if reference not in self.runs:
            raise ValueError(
                f"No twin is named {reference!r}. Choose from: {', '.join(self.runs)}."
            )
        return {
            name: find_parting(runs, self.runs[reference], keys, self.margin)
            for name, runs in self.runs.items()
            if name != reference
        }

    def to_dataframe(self) -> DataFrame:
        """One row for each run, with its events."""
        return run_table(self._groups, self.margin)

    def charts(self) -> dict[str, Chart]:
        """The panels of `plot` by name, and "events"."""
        partings = self.observed_break_even
        return curve_charts(self._groups, partings) | {"events": timeline(self._groups, partings)}

    def plot(
        self, panels: Iterable[str] | None = None, size: tuple[float, float] | None = None
    ) -> Figure:
        """Sharpness, Fisher trace, loss and their differences from GD, with bands over seeds.

        `panels` picks from "sharpness", "fisher" and "loss", each also with "-gap" added, and
        "rate" under a schedule. `size` is the width and height in inches.
        """
        charts = curve_charts(self._groups, self.observed_break_even)
        if panels is None:
            panels = [name for name in charts if name != "rate"]
        return draw(choose(charts, panels), size, shared_legend=True)

    def plot_events(self, size: tuple[float, float] | None = None) -> Figure:
        """The observed break-even point of each twin beside each criterion's step."""
        size = size or (7.5, min(1.7 + 0.45 * len(self.runs), 50))
        return draw([timeline(self._groups, self.observed_break_even)], size, shared_legend=True)

    def __repr__(self) -> str:
        groups = self._groups
        from_baseline = self.partings(BASELINE) if BASELINE in self.runs else {}
        return paragraphs(
            of_comparison(groups, self.observed_break_even, from_baseline),
            self._table(from_baseline),
            criteria(groups),
            self._method(),
            dict.fromkeys(note for group in groups for run in group.runs for note in run.notes),
        )

    def _repr_html_(self) -> str:
        return embedded(page("Comparison", repr(self), list(self.charts().values())))

    @cached_property
    def _groups(self) -> list[Group]:
        return [Group(name, {}, runs) for name, runs in self.runs.items()]

    def _method(self) -> Iterator[str]:
        descent = self.runs[GD_TWIN][0]
        config, setting = descent.config, descent.setting
        seeds = max(map(len, self.runs.values()))
        yield (
            f"Twins from one start: {setting.n:,} examples, batches of {config['batch_size']}, "
            f"rate {config['lr']:g}, {config['steps']:,} steps, {seeds} seed{'s' * (seeds > 1)}, "
            f"measured on {setting.examples:,} examples."
        )
        yield (
            "Sharpness is the loss's steepest curvature, and the Fisher trace its curvature summed "
            "over all directions. The table has their means over the last quarter of the steps, ± "
            "the standard deviation over seeds."
        )
        yield (
            "A twin has parted from another once both differ by more than two standard deviations "
            f"and {100 * self.margin:g}%, three times in a row. The step at which it parts from GD "
            "is its observed break-even point."
        )

    def _table(self, from_baseline: dict[str, Finding]) -> Iterator[str]:
        partings = {OBSERVED_TITLE: self.observed_break_even}
        if any(f.step is not None for name, f in from_baseline.items() if name != GD_TWIN):
            partings[f"Parts from {BASELINE}"] = from_baseline
        rows = [["Twin", *_LATE.values(), *partings]]
        for group in self._groups:
            late = [plus_minus(late_means(group.runs, key)) * group.finished for key in _LATE]
            name = "" if group.label == GD_TWIN else group.label
            rows.append([group.label, *late, *(_when(one.get(name)) for one in partings.values())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "   ".join(map(str.ljust, row, widths)).rstrip()


def _when(finding: Finding | None) -> str:
    if finding is None:
        return ""
    if finding.status == "seen":
        return f"steps {finding.after:,} to {finding.step:,}" + " (at once)" * (not finding.after)
    return "none" if finding.status == "not seen" else finding.status
