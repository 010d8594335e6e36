"""Follows every step of training, at almost no cost."""

from sgd_dynamics.tracker.watch.watcher import Watcher

__all__ = ["Watcher"]
