"""The types of `track`'s options, for the functions that pass them on."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypedDict

from sgd_dynamics.callbacks import Callback
from sgd_dynamics.objective.model.calling import Forward
from sgd_dynamics.objective.model.parameters import Selection
from sgd_dynamics.tracker.grid import Every
from sgd_dynamics.tracker.journal import Logger


class MeasureOptions(TypedDict, total=False):
    """All options but the one that says when to measure. `Tracker` describes each."""

    log_dir: str | os.PathLike[str] | None
    config: Any
    loggers: Iterable[Logger]
    callbacks: Iterable[Callback] | None
    examples: int | Literal["auto"] | None
    accuracy: float
    forward: Forward | None
    prepare: Callable[[Any], Any] | None
    batch_size: int | None
    sampler: Any
    steps_per_epoch: int | None
    parameters: Selection
    dropout: bool
    memory: int | None
    seed: int
    distributed: bool | None
    check_loop: bool
    accumulate: int | None
    averages_batches: bool


class TrackOptions(MeasureOptions, total=False):
    """All options of `track`."""

    every: Every
