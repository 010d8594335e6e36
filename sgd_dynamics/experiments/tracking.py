"""The tracker of a `train` run: what it measures, at which steps, and at what cost."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sgd_dynamics.callbacks import defaults
from sgd_dynamics.experiments import distributed
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data
from sgd_dynamics.experiments.evaluation import evaluate
from sgd_dynamics.experiments.folder import plain_options
from sgd_dynamics.experiments.loop import Loop, backpropagate
from sgd_dynamics.experiments.recipe import loss_function, measured_examples
from sgd_dynamics.stability import Setting
from sgd_dynamics.tracker import Tracker
from sgd_dynamics.tracker.grid import Every, make_grid, measurement_cost

_MILESTONES, _FEWEST_MEASUREMENTS = 50, 25
# A smaller batch takes about as long as one of this size.
_SMALLEST_BATCH = 64
_SCORED_EXAMPLES = 2048


def milestones(epochs: int, steps_per_epoch: int) -> list[int]:
    """About fifty steps up to the last: ends of epochs, and steps between them if there are few."""
    if 3 * epochs >= 2 * _MILESTONES:
        gap = round(epochs / _MILESTONES)
        return [epoch * steps_per_epoch for epoch in (*range(gap, epochs, gap), epochs)]
    return _evenly(epochs, steps_per_epoch, round(_MILESTONES / epochs))


def _evenly(epochs: int, steps_per_epoch: int, per_epoch: int) -> list[int]:
    parts = min(per_epoch, steps_per_epoch)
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
    # A batch that is cut into parts, or shared between ranks, is never there whole to be compared.
    whole = loop.backward is backpropagate
    tracker = Tracker(
        loop.model,
        loop.optimizer,
        loss_function(config),
        measured_examples(config, data),
        every=_every(config, loop),
        log_dir=out,
        check_loop=whole,
        **tracker_options(config, data, loop, callbacks),
    )
    tracker.note(*caveats(config))
    if stored is not None:
        tracker.load_state_dict(stored)
    own = loop.batch_loss if whole else None
    loop.watch = lambda loss: tracker.observe(loss, getattr(own, "batch", None))
    return tracker


def tracker_options(
    config: TrainConfig, data: Data, loop: Loop, callbacks: Sequence[Any] | None = None
) -> dict[str, Any]:
    """The options of `track` that say what is measured, be it live or from checkpoints."""
    last, loss_fn = config.epochs * loop.steps_per_epoch, loss_function(config)
    scored = {"auto": _SCORED_EXAMPLES, "all": None}.get(str(config.examples), config.examples)

    def scores(context: Any) -> dict[str, Any]:
        """Scoring all examples at every measurement could outweigh a short run."""
        limit: Any = None if context.step == last else scored
        return evaluate(loop.model, loss_fn, data, limit)

    share = math.ceil(loop.batch_size / distributed.world_size())
    return {
        "callbacks": [*(defaults() if callbacks is None else callbacks), scores],
        "examples": None if config.examples == "all" else config.examples,
        "accuracy": config.accuracy,
        "batch_size": None if loop.full_batch and config.augment == "none" else share,
        "sampler": loop.sampler,
        "config": plain_options(config) | {"checksum": data.checksum},
    }


def caveats(config: TrainConfig) -> Iterator[str]:
    if config.augment != "none":
        yield (
            "Each measured example has one random augmentation, the same at every step. Where all "
            "examples are measured, the errors leave out the luck of that draw."
        )
    if config.precision != "float32":
        yield f"Training ran in {config.precision}, and the measurements in float32."


def expected_cost(config: TrainConfig, loop: Loop, setting: Setting) -> str:
    """A sentence on how often the rest of the run is measured, and what that should cost."""
    accuracy = config.accuracy if setting.fresh else None
    after = make_grid(_every(config, loop), setting, loop.model, accuracy)
    last, step, count = config.epochs * loop.steps_per_epoch, loop.step, int(loop.step == 0)
    while step < last and count < 1000:
        step, count = int(min(after(step), last)), count + 1
    count = round(count * (last - loop.step) / (step - loop.step))
    measuring = count * measurement_cost(setting, loop.model, accuracy)
    share = measuring / (measuring + (last - loop.step) * max(loop.batch_size, _SMALLEST_BATCH))
    cure = " A larger --every or --accuracy lowers that." if share > 0.5 else ""
    percent = min(max(5 * round(20 * share), 5), 95)
    times = f"{count:,} measurement{'s' * (count > 1)}"
    return f"Expect {times}, for roughly {percent}% of the time.{cure}"


def _every(config: TrainConfig, loop: Loop) -> Every:
    if config.every is not None:
        return None if config.every == "auto" else config.every
    if config.examples == "auto" and config.epochs < _FEWEST_MEASUREMENTS:
        per_epoch = math.ceil(_FEWEST_MEASUREMENTS / config.epochs)
        return _evenly(config.epochs, loop.steps_per_epoch, per_epoch)
    return milestones(config.epochs, loop.steps_per_epoch)
