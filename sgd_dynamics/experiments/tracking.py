"""The tracker of a `train` run: what it measures, at which steps, and at what cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sgd_dynamics as sgd
from sgd_dynamics.experiments import distributed
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data
from sgd_dynamics.experiments.evaluation import evaluate
from sgd_dynamics.experiments.folder import plain_options
from sgd_dynamics.experiments.loop import Loop
from sgd_dynamics.experiments.recipe import loss_function, measured_examples

if TYPE_CHECKING:
    from sgd_dynamics.tracker import Tracker

_MILESTONES = 50
_SCORED_EXAMPLES = 2048


def milestones(epochs: int, steps_per_epoch: int) -> list[int]:
    """About fifty steps up to the last: ends of epochs, and steps between them if there are few."""
    if 3 * epochs >= 2 * _MILESTONES:
        gap = round(epochs / _MILESTONES)
        return [epoch * steps_per_epoch for epoch in (*range(gap, epochs, gap), epochs)]
    parts = min(round(_MILESTONES / epochs), steps_per_epoch)
    return [part * steps_per_epoch // parts for part in range(1, epochs * parts + 1)]


def attach(
    config: TrainConfig,
    data: Data,
    loop: Loop,
    out: Path,
    callbacks: Sequence[Any] | None,
    stored: dict[str, Any] | None,
) -> Tracker:
    """A tracker on `loop`, which continues from the state `stored` if there is one."""
    steps = milestones(config.epochs, loop.steps_per_epoch)
    tracker = sgd.track(
        loop.model,
        loop.optimizer,
        loss_function(config),
        measured_examples(config, data),
        every=None if config.every == "auto" else config.every or steps,
        log_dir=out,
        **tracker_options(config, data, loop, callbacks),
    )
    tracker.note(*caveats(config))
    if stored is not None:
        tracker.load_state_dict(stored)
    return tracker


def tracker_options(
    config: TrainConfig, data: Data, loop: Loop, callbacks: Sequence[Any] | None = None
) -> dict[str, Any]:
    """The options of `track` that say what is measured, be it live or from checkpoints."""
    steps, loss_fn = milestones(config.epochs, loop.steps_per_epoch), loss_function(config)
    scored = {"auto": _SCORED_EXAMPLES, "all": None}.get(str(config.examples), config.examples)

    def accuracy(context: Any) -> dict[str, Any]:
        """Scoring all examples at every measurement could outweigh a short run."""
        limit: Any = None if context.step == steps[-1] else scored
        return evaluate(loop.model, loss_fn, data, limit)

    share = math.ceil(loop.batch_size / distributed.world_size())
    return {
        "callbacks": [*(sgd.callbacks.defaults() if callbacks is None else callbacks), accuracy],
        "examples": None if config.examples == "all" else scored,
        "batch_size": None if loop.full_batch and config.augment == "none" else share,
        "sampler": loop.sampler,
        "config": plain_options(config) | {"checksum": data.checksum},
    }


def caveats(config: TrainConfig) -> Iterator[str]:
    if config.augment != "none":
        yield "Each measured example has one random augmentation, the same at every step."
    if config.precision != "float32":
        yield f"Training ran in {config.precision}, and the measurements in float32."
