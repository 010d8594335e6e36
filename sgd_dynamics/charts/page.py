"""One HTML page with a verdict and its charts, which needs no other file and no network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from sgd_dynamics.charts.chart import Chart
from sgd_dynamics.charts.interactive import plotly_figure


def page(
    title: str,
    verdict: str,
    charts: Sequence[Chart],
    tables: Mapping[str, Sequence[Sequence[Any]]] | None = None,
) -> str:
    """The first paragraph of `verdict` opens the page, and the rest follows the charts.

    `tables` maps a heading to rows, the first of which names the columns.
    """
    from jinja2 import Template
    from plotly.offline import get_plotlyjs

    opening, _, details = verdict.strip().partition("\n\n")
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    html = Template(source, autoescape=True, trim_blocks=True).render(
        title=title,
        # A line that starts with a space continues the one before.
        opening=opening.replace("\n ", " ").splitlines(),
        details=details,
        charts=charts,
        figures=[plotly_figure(chart) for chart in charts],
        tables=tables or {},
        library=get_plotlyjs(),
    )
    # The name of a file may hold bytes that are no text.
    return html.encode(errors="replace").decode()


def embedded(html: str) -> str:
    """A page for a notebook's cell, in a frame that keeps it from the notebook's own code."""
    style = "width: 100%; height: 760px; border: 0"
    frame = f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(html)}"></iframe>'
    return f"<div>{frame}</div>"
