"""Measuring after the fact: from the checkpoints of any training to an ordinary run."""

from sgd_dynamics.checkpoints.measuring import measure_checkpoints

__all__ = ["measure_checkpoints"]
