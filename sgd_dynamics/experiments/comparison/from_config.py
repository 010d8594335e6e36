"""A comparison on the data, model and optimizer that a config names."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sgd_dynamics.experiments.analysis.comparison import Comparison
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.checkpoint import load_checkpoint
from sgd_dynamics.experiments.comparison.plan import compare
from sgd_dynamics.experiments.config import PLACES, TrainConfig
from sgd_dynamics.experiments.data import Data, load_data
from sgd_dynamics.experiments.data.named import NAMES
from sgd_dynamics.experiments.distributed import usable_device
from sgd_dynamics.experiments.folder import plain_options
from sgd_dynamics.experiments.optimizers import build_optimizer, build_scheduler
from sgd_dynamics.experiments.recipe import loss_function

log = logging.getLogger(__name__)

# A twin has its own sampler and seed, and a resumed one may be on another machine.
_NOT_STORED = ("sampler", "seed", *PLACES)


def compare_config(
    config: TrainConfig, *, seeds: int, checkpoint: Path | None = None, **options: Any
) -> Comparison:
    """`compare`, with the initial weights of `config.seed` or those of a checkpoint of `train`."""
    if config.examples == "auto":  # All twins must be measured on the same examples.
        config = replace(config, examples=2048)
    if config.batch_size == "full" or config.every == "never":
        raise ValueError("compare needs a number for --batch-size, and cannot use --every never.")
    if config.augment != "none" or config.clip or config.precision != "float32":
        raise ValueError("compare cannot augment, clip or mix precisions. Leave those options out.")
    saved = None if checkpoint is None else load_checkpoint(checkpoint)
    data = load_data(config, usable_device(config.device))
    if config.data not in NAMES:
        log.info("%s: %s", config.data, data.describe())
    loop = build_loop(replace(config, sampler=TrainConfig.sampler), data)
    steps = config.epochs * loop.steps_per_epoch
    if saved is not None:
        _fork(loop.model, saved, data)

    def optimizer(parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
        made = build_optimizer(config, nn.ParameterList(parameters))
        if saved is not None and saved["options"]["optimizer"] == config.optimizer:
            # Momentum and Adam's moments carry over; the rate and the other options do not.
            moments = copy.deepcopy(saved["optimizer"]["state"])
            made.load_state_dict(made.state_dict() | {"state": moments})
        return made

    stored = {key: value for key, value in plain_options(config).items() if key not in _NOT_STORED}
    return compare(
        loop.model,
        loss_function(config),
        data.train,
        lr=config.rate,
        batch_size=config.batch_size,
        epochs=config.epochs,
        seeds=range(config.seed, config.seed + seeds),
        optimizer=optimizer,
        scheduler=lambda made: build_scheduler(config, made, steps),
        every=None if config.every == "auto" else config.every,
        examples=None if config.examples == "all" else int(config.examples),
        log_dir=config.out,
        resume=config.resume,
        config=stored | {"start": f"step {saved['step']}" if saved else f"seed {config.seed}"},
        **options,
    )


def _fork(model: nn.Module, saved: dict[str, Any], data: Data) -> None:
    try:
        model.load_state_dict(saved["model"])
    except RuntimeError as error:
        raise ValueError(
            "The checkpoint's weights do not fit this model and data. Leave out --model, --width "
            "and the options of the data, and the checkpoint's own are used."
        ) from error
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ValueError("The checkpoint's run diverged: its weights are not finite. Use another.")
    if saved["checksum"] != data.checksum:
        log.warning("The checkpoint was trained on other examples than the twins will be.")
    log.info("The twins start from the checkpoint's step %s, which is their step 0.", saved["step"])
