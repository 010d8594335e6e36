"""Measure a model while it trains, from an unchanged training loop."""

from sgd_dynamics.tracker.checks import check_options
from sgd_dynamics.tracker.tracker import Tracker, outcome_of

track = Tracker

__all__ = ["Tracker", "check_options", "outcome_of", "track"]
