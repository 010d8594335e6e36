"""`sgd-dynamics report DIR`: a page, figures and a table from the records alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

if TYPE_CHECKING:
    from sgd_dynamics.experiments.analysis.report import Report


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write a web page, figures and a table for a run, a comparison or a sweep."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run's folder, or any folder with runs under it. They may still be going."""
    out: Path | None = None
    """Folder for the figures and tables, which replace those of an earlier report.
    Unset: DIR/report."""
    margin: float | None = None
    """The least gap, as a share of GD's value, at which twins count as apart. Unset: 0.02."""
    panels: tuple[str, ...] | None = None
    """The panels of the main figure, such as sharpness loss. A wrong name lists the right ones."""
    size: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="WIDTH HEIGHT")] = None
    """The size of the main figure in inches."""


def run(options: Options) -> int:
    from sgd_dynamics.experiments.analysis.parting import MARGIN
    from sgd_dynamics.experiments.analysis.report import report

    margin = MARGIN if options.margin is None else options.margin
    print_report(report(options.folder, options.out, margin, options.panels, options.size))
    return 0


def print_report(report: "Report") -> None:
    print(f"{report.verdict}\n\nA page for your browser, figures (each also as PDF) and tables:")
    for file in report.files:
        print(f"  {file}")
