"""A page, figures and a table for whatever runs a folder holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sgd_dynamics import plotting
from sgd_dynamics.charts import choose, draw, page
from sgd_dynamics.experiments.analysis.comparison import Comparison
from sgd_dynamics.experiments.analysis.conclusion import criteria, of_sweep, paragraphs
from sgd_dynamics.experiments.analysis.curves import curve_charts
from sgd_dynamics.experiments.analysis.events import against_lr_over_batch
from sgd_dynamics.experiments.analysis.groups import find_runs, group_runs
from sgd_dynamics.experiments.analysis.parting import MARGIN, check_margin
from sgd_dynamics.experiments.analysis.table import page_tables, run_table, write_csv
from sgd_dynamics.run.plot import run_charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE = "report.html"


@dataclass(frozen=True)
class Report:
    """The verdict in words, and the HTML, PNG and CSV files written."""

    verdict: str
    files: list[Path]


def report(
    folder: str | Path,
    out: str | Path | None = None,
    margin: float = MARGIN,
    panels: Sequence[str] | None = None,
    size: tuple[float, float] | None = None,
) -> Report:
    """Write report.html, figures (PNG and PDF) and CSV tables to `out`, by default `folder`/report.

    `panels` and `size`, a width and a height in inches, are for the main figure.
    """
    check_margin(margin)
    folder = Path(folder).expanduser()
    out = folder / "report" if out is None else Path(out).expanduser()
    runs = find_runs(folder)
    groups = group_runs(runs)
    tables = {"runs": run_table(groups, margin)}
    drawn: dict[str, Figure] = {}
    if len(runs) == 1:
        (summary,) = groups[0].summaries
        kind, verdict, charts = "Run", str(summary), list(run_charts(summary).values())
        if charts:
            drawn["run"] = runs[0].plot(panels=panels, size=size)
        tables["records"] = runs[0].to_dataframe()
    elif comparison := Comparison.of(groups, margin):
        kind, verdict, charts = "Comparison", str(comparison), list(comparison.charts().values())
        drawn = {"curves": comparison.plot(panels, size), "events": comparison.plot_events()}
    else:
        curves, events = curve_charts(groups, {}), against_lr_over_batch(groups)
        verdict = paragraphs(of_sweep(groups), criteria(groups))
        kind, charts = "Sweep", [*curves.values(), *events]
        drawn["curves"] = draw(choose(curves, panels), size, shared_legend=True)
        if events:
            drawn["events"] = draw(events, shared_legend=True)

    out.mkdir(parents=True, exist_ok=True)
    html = page(f"{kind}: {folder.resolve().name}", verdict, charts, page_tables(groups))
    (out / PAGE).write_text(html, encoding="utf-8")
    files = [out / PAGE, *(plotting.save(figure, out / name) for name, figure in drawn.items())]
    for name, table in tables.items():
        files.append(out / f"{name}.csv")
        write_csv(table, files[-1])
    return Report(verdict, files)
