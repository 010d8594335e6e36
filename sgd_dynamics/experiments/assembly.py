"""From a config and its data to a loop that is ready to run."""

import logging
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data
from sgd_dynamics.experiments.loop import Loop
from sgd_dynamics.experiments.models import build_model
from sgd_dynamics.experiments.optimizers import build_optimizer, build_scheduler
from sgd_dynamics.experiments.recipe import BatchLoss
from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.isolation import seed_streams
from sgd_dynamics.samplers import Incremental, scheme_of

log = logging.getLogger(__name__)

_TRIAL_BATCH = 2


def build_loop(config: TrainConfig, data: Data) -> Loop:
    """The model, optimizer, schedule and sampler of `config`, on the device of `data`."""
    inputs, labels = data.train
    scheme = scheme_of(config.sampler, labels)
    n, classes = len(labels), len(data.classes)
    batch_size = n if config.batch_size == "full" else min(config.batch_size, n)
    if config.batch_size not in ("full", batch_size):
        log.warning("There are only %d training examples, so a batch has %d.", n, n)

    try:
        model = build_model(
            config.model, inputs.shape[1:], classes, config.activation, config.width, config.seed
        ).to(inputs.device)
    except RuntimeError as error:
        raise ValueError(
            f"Cannot build --model {config.model} ({error}). Lower --width or --image-size."
        ) from error
    last_batch = n % batch_size or batch_size
    _try_model(model, inputs[: min(last_batch, _TRIAL_BATCH)], classes, config)

    if config.batch_size == "full":
        scheme = Incremental
    loop: Loop = Loop(
        model=model,
        optimizer=build_optimizer(config, model),
        sampler=scheme(n, seed=config.seed, rank=0, world_size=1),
        batch_size=batch_size,
        batch_loss=BatchLoss(config, data, model, lambda: divmod(loop.step, loop.steps_per_epoch)),
        clip=config.clip,
    )
    loop.scheduler = build_scheduler(config, loop.optimizer, config.epochs * loop.steps_per_epoch)
    return loop


def trial_output(model: nn.Module, batch: Tensor, seed: int) -> Any:
    """One seeded pass, which leaves the model's buffers as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not is_lazy(buffer)]
    with untouched(batch.device):
        seed_streams(seed + 1, batch.device)  # Lazy layers draw their weights now.
        output = model(batch.clone())
    for buffer, before in buffers:
        buffer.copy_(before)
    return output


def _try_model(model: nn.Module, batch: Tensor, classes: int, config: TrainConfig) -> None:
    """Find out before training whether the model suits the data, and its smallest batch."""
    name = config.model
    try:
        output = trial_output(model, batch, config.seed)
    except (RuntimeError, ValueError, AssertionError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"--model {name} fails on a batch of shape {tuple(batch.shape)} ({cause}). It may need "
            "another --image-size, or a --batch-size that leaves no batch of one example."
        ) from error
    got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if got != (len(batch), classes):
        raise ValueError(
            f"--model {name} must return a tensor of shape {(len(batch), classes)}, one score for "
            f"each example and class, not {got}."
        )
