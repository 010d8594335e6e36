"""The tracker as a Lightning callback."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from sgd_dynamics.arguments import local_folder
from sgd_dynamics.objective.data.loader import read_loader
from sgd_dynamics.objective.model.calling import Forward, LossFn, Program
from sgd_dynamics.run import Record, scalars
from sgd_dynamics.run.numbered import claim_folder, release_folder
from sgd_dynamics.samplers.lightning import ResumeSamplers
from sgd_dynamics.tracker import Tracker, check_options, outcome_of
from sgd_dynamics.tracker.options import TrackOptions

__all__ = ["DynamicsCallback", "ResumeSamplers"]


class DynamicsCallback(ResumeSamplers):
    """Tracks a `fit`: `Trainer(callbacks=[DynamicsCallback(F.cross_entropy, every=50)])`.

    `options` are those of `track`. The trainer supplies the model, the optimizers, the loader, the
    accumulation, the batch hooks, the loggers and the folder. Unless `check_loss` is False, the
    first step is checked against `loss_fn`. `tracker` exists from the start of training. Its state
    travels in Lightning's checkpoints.
    """

    def __init__(
        self, loss_fn: LossFn, *, check_loss: bool = True, **options: Unpack[TrackOptions]
    ) -> None:
        check_options(options, Tracker)
        self.loss_fn, self.check_loss, self.options = loss_fn, check_loss, options
        self.tracker: Tracker | None = None
        self._loaded: dict[str, Any] = {}
        self._folder: Path | None = None
        self._sizes: tuple[float, int] = (0, 1)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        sharded = DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy
        if stage == "fit" and isinstance(trainer.strategy, sharded):
            raise ValueError(
                f"{type(trainer.strategy).__name__} shards the model, which DynamicsCallback does "
                'not support. Use strategy="ddp" to measure.'
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        forward, loader = self.options.get("forward"), trainer.train_dataloader
        if isinstance(loader, Mapping | list | tuple):
            raise ValueError(
                "DynamicsCallback needs one training DataLoader. With several, call "
                "sgd_dynamics.track in on_train_start with the data to measure on."
            )
        if type(pl_module).forward is LightningModule.forward and not forward:
            raise ValueError(
                f"{type(pl_module).__name__} has no forward method. Give it one, or pass "
                "forward=, a function (module, batch) -> (output, target)."
            )
        if trainer.precision == "64-true":
            forward = partial(_in_float64, self.loss_fn, forward)
        state = self.state_dict() if trainer.global_step else {}
        options: dict[str, Any] = {
            **_known_options(trainer),
            "check_loop": self.check_loss,
            **self.options,
        }
        # A trial run leaves nothing behind.
        if "log_dir" not in options and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            options["log_dir"] = self._folder = _own_folder(trainer, state.get("id"))
        theirs = [partial(_log, logger) for logger in trainer.loggers]
        options |= {"forward": forward, "loggers": [*options.get("loggers", ()), *theirs]}
        reading = read_loader(loader, options.get("batch_size"))
        if math.isfinite(trainer.num_training_batches):
            reading = reading.stopping_after(int(trainer.num_training_batches))
        self._sizes = trainer.num_training_batches, options["accumulate"]
        self.tracker = Tracker(pl_module, trainer.optimizers, self.loss_fn, reading, **options)
        if state:
            self.tracker.load_state_dict(state)
        else:  # Lightning counts the steps of every optimizer.
            self.tracker.start_at(trainer.global_step // len(trainer.optimizers))
        self._loaded = {}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self.tracker and "prepare" not in self.options:  # Else the step has yet to prepare it.
            self.tracker.observe(batch=batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        (batches, first), accumulate = self._sizes, trainer.accumulate_grad_batches
        if self.tracker and pl_module.automatic_optimization and accumulate != first:
            self.tracker.note(
                f"Some epochs accumulated {accumulate} batches a step, not {first}. "
                "Epochs, b and k are stated as at the start."
            )
        if self.tracker and trainer.num_training_batches != batches:
            self.tracker.note(
                "The training loader was replaced by one of another length. "
                "All values are those of the first one's examples."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if self.tracker:
            self.tracker.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self.tracker:
            self.tracker.close(outcome_of(type(exception)))
        if trainer.is_global_zero:
            release_folder(self._folder)

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self.tracker.state_dict() if self.tracker else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


def _known_options(trainer: Trainer) -> dict[str, Any]:
    """The options of `track` that follow from the trainer."""
    automatic = trainer.lightning_module.automatic_optimization
    accumulate = trainer.accumulate_grad_batches
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler):  # It acts when an epoch starts.
            accumulate = callback.get_accumulate_grad_batches(trainer.current_epoch)
    # Lightning has no public way to ask whether the module or the data module has a hook.
    selector: Any = trainer._data_connector._datahook_selector
    names = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
    before, transfer, after = (getattr(selector.get_instance(name), name) for name in names)
    convert, device = trainer.precision_plugin.convert_input, trainer.strategy.root_device
    return {
        # A module that steps by hand also accumulates by hand, and the check counts its batches.
        "accumulate": accumulate if automatic else None,
        "averages_batches": automatic,
        "prepare": partial(_prepared, convert, before, transfer, after, device),
        "config": dict(trainer.lightning_module.hparams),
    }


def _prepared(
    convert: Callable[..., Any],
    before: Callable[..., Any],
    transfer: Callable[..., Any],
    after: Callable[..., Any],
    device: torch.device,
    batch: Any,
) -> Any:
    """The batch as `training_step` gets it."""
    return after(transfer(before(convert(batch), 0), device, 0), 0)


def _in_float64(loss_fn: LossFn, forward: Forward | None, model: Any, batch: Any) -> Any:
    """As in Lightning's own steps, the tensors that the model makes are in float64."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return Program(model, loss_fn, forward).predict(batch)
    finally:
        torch.set_default_dtype(default)


def _own_folder(trainer: Trainer, identity: str | None) -> Path:
    parent = local_folder("The trainer's log folder", trainer.log_dir or trainer.default_root_dir)
    return trainer.strategy.broadcast(
        claim_folder(parent, identity) if trainer.is_global_zero else parent
    )


def _log(logger: Logger, record: Record) -> None:
    logger.log_metrics(scalars(record, "dynamics/"), step=record["step"])
