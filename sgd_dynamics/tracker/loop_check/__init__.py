"""Compares what a tracker was told with what the training loop does in its first steps."""

from sgd_dynamics.tracker.loop_check.check import LoopCheck
from sgd_dynamics.tracker.loop_check.findings import Mismatch

__all__ = ["LoopCheck", "Mismatch"]
