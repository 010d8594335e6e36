"""A run: its records, its folder on disk, its loggers, its figure and its verdict."""

from sgd_dynamics.run.config import plain_config
from sgd_dynamics.run.folder import holds_run, load_run
from sgd_dynamics.run.history import Outcome, Record, Spike, blew_up
from sgd_dynamics.run.lock import FolderInUse, hold_folder
from sgd_dynamics.run.loggers import scalars
from sgd_dynamics.run.run import Run
from sgd_dynamics.run.summary import Summary

__all__ = [
    "FolderInUse",
    "Outcome",
    "Record",
    "Run",
    "Spike",
    "Summary",
    "blew_up",
    "hold_folder",
    "holds_run",
    "load_run",
    "plain_config",
    "scalars",
]
