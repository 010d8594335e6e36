"""The tracker as a Lightning callback."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.utils.data import DataLoader

from sgd_dynamics.samplers.lightning import ResumeSamplers
from sgd_dynamics.tracker import Tracker
from sgd_dynamics.tracker.checks import check_options
from sgd_dynamics.tracker.loss_check import rehearsal, require_same_loss
from sgd_dynamics.tracker.tracker import outcome_of

__all__ = ["DynamicsCallback", "ResumeSamplers"]


class DynamicsCallback(ResumeSamplers):
    """Tracks a `fit`: `Trainer(callbacks=[DynamicsCallback(F.cross_entropy, every=50)])`.

    `options` are those of `track`. The trainer supplies the model, the optimizer, the loader, the
    accumulation and the batch hooks, and the run goes to `dynamics/` in its log folder. Unless
    `check_loss` is False, the first batch shows whether `loss_fn` gives `training_step`'s loss.
    `tracker` exists from the start of training. Its state travels in Lightning's checkpoints.
    """

    def __init__(
        self, loss_fn: Callable[[Any, Any], Tensor], *, check_loss: bool = True, **options: Any
    ) -> None:
        check_options(options, Tracker)
        self.loss_fn, self.check_loss, self.options = loss_fn, check_loss, options
        self.tracker: Tracker | None = None
        self._loaded: dict[str, Any] = {}
        self._accumulate = 1
        self._unchecked = False
        self._our_losses: list[float] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        sharded = DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy
        if stage == "fit" and isinstance(trainer.strategy, sharded):
            raise ValueError(
                f"{type(trainer.strategy).__name__} shards the model, and sharded models "
                '(FSDP, DeepSpeed) are not supported. Use strategy="ddp" to measure.'
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if len(trainer.optimizers) != 1 or not isinstance(trainer.train_dataloader, DataLoader):
            raise ValueError(
                "DynamicsCallback needs one optimizer and one training DataLoader. "
                "With several, call sgd_dynamics.track in on_train_start with the ones to follow."
            )
        if type(pl_module).forward is LightningModule.forward and not self.options.get("forward"):
            raise ValueError(
                f"{type(pl_module).__name__} has no forward method. Give it one, or pass "
                "forward=, a function (module, batch) -> (output, target)."
            )
        state = self.state_dict() if trainer.global_step else {}
        options = {**_known_options(trainer), **self.options}
        self._accumulate = options["accumulate"]
        self.tracker = Tracker(
            pl_module, trainer.optimizers[0], self.loss_fn, trainer.train_dataloader, **options
        )
        if state:
            self.tracker.load_state_dict(state)
        else:
            self.tracker.step = trainer.global_step
        if trainer.gradient_clip_val:
            self.tracker.note(f"This run clips gradients at {trainer.gradient_clip_val:g}.")
        self._loaded, self._unchecked = {}, self.check_loss

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._unchecked:
            return
        # The step that follows draws the same dropout masks as this pass, unless it is compiled.
        draws = 8 if _is_compiled(pl_module) else 1
        with (
            rehearsal(pl_module, self.loss_fn, self.options.get("forward")) as (_, loss),
            trainer.precision_plugin.train_step_context(),
        ):
            self._our_losses = [loss(batch) for _ in range(draws)]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not (self._unchecked and self._our_losses and self.tracker):
            return
        self._unchecked = False
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if loss is None:
            self.tracker.note("training_step returned no loss, so loss_fn was not checked.")
            return
        exact = trainer.precision in ("32-true", "64-true") and pl_module.device.type == "cpu"
        theirs = float(loss) * trainer.accumulate_grad_batches
        require_same_loss(self._our_losses, theirs, 1e-4 if exact else 2e-2)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        accumulate = trainer.accumulate_grad_batches
        if self.tracker and pl_module.automatic_optimization and accumulate != self._accumulate:
            self.tracker.note(
                f"Some epochs accumulated {accumulate} batches a step, not {self._accumulate}. "
                "There b, k, the epoch and every criterion but the edge of stability are wrong."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.tracker:
            self.tracker.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self.tracker:
            self.tracker.close(outcome_of(type(exception)))

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self.tracker.state_dict() if self.tracker else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


def _known_options(trainer: Trainer) -> dict[str, Any]:
    """The options of `track` that follow from the trainer."""
    batches, accumulate = trainer.num_training_batches, trainer.accumulate_grad_batches
    log_dir = Path(trainer.log_dir or trainer.default_root_dir, "dynamics")
    return {
        # A trial run has no numbered log folder, and would block the next one.
        "log_dir": None if trainer.fast_dev_run else log_dir,  # type: ignore[attr-defined]
        "accumulate": accumulate,
        "averages_batches": True,
        "steps_per_epoch": math.ceil(batches / accumulate) if math.isfinite(batches) else None,
        "prepare": partial(_prepared, trainer),
        "config": dict(trainer.lightning_module.hparams),
    }


def _prepared(trainer: Trainer, batch: Any) -> Any:
    """The batch as `training_step` gets it, after the hooks of the module or data module."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def _is_compiled(module: LightningModule) -> bool:
    marks = ("_compiler_ctx", "_orig_mod", "_compiled_call_impl")
    return any(getattr(part, mark, None) is not None for part in module.modules() for mark in marks)
