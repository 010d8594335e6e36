"""Charts as data, and two ways to show them: a figure for a paper, and a page for a browser."""

from sgd_dynamics.charts.chart import Chart, Event, Series, choose
from sgd_dynamics.charts.figure import draw
from sgd_dynamics.charts.page import embedded, page

__all__ = ["Chart", "Event", "Series", "choose", "draw", "embedded", "page"]
