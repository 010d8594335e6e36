"""Resuming under Lightning, which starts a loader before it tells the sampler the epoch."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from sgd_dynamics.samplers.base import EpochSampler
from sgd_dynamics.samplers.nesting import nesting

_KEY = "sgd_dynamics_sampler_epoch"


class ResumeSamplers(Callback):
    """Makes a resumed `fit` see the batches that an unbroken one would have seen.

    Without it, loader workers have fetched from epoch 0 by the time Lightning calls `set_epoch`,
    and a run resumed inside an epoch starts that epoch's order again. It counts the epochs itself,
    since Lightning counts one twice when `max_steps` has cut it in two.

    A sampler inside a batch sampler is found too. If that has no fixed `batch_size`, a run resumed
    inside an epoch starts the epoch's order again.
    """

    _epoch: int | None = None  # of the latest batch
    _held = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has no public handle on the running loaders or on its place in an epoch.
        loop: Any = trainer.fit_loop
        _require_samplers_kept(trainer)
        if not loop.epoch_loop.batch_progress.total.processed:
            self._epoch = -1
            return
        if self._epoch is None:  # The checkpoint was written without this callback.
            begun = loop.epoch_loop.batch_progress.current.processed > 0
            self._epoch = loop.epoch_progress.current.started - (1 if begun else 2)
        if not _samplers(trainer):
            return
        self._hold(trainer, True)
        stateful = any(hasattr(each, "load_state_dict") for each in loop._combined_loader.flattened)
        if stateful and loop.restarted_mid_epoch and _batches_done(trainer):
            return  # Lightning has restored such a loader's place, and a restart would lose it.
        closed = loop.epoch_progress.current.started == loop.epoch_progress.current.processed
        if closed and loop.epoch_loop.restarted_on_last and not _batches_done(trainer):
            # Under max_steps it would go on with the finished epoch, for one batch too many.
            loop.epoch_loop.restarting = False
        self._place(trainer)
        with torch.random.fork_rng(devices=[]):
            iter(loop._data_fetcher)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop: Any = trainer.fit_loop.epoch_loop
        if loop.batch_progress.total.processed:
            self._place(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._held:
            self._hold(trainer, False)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0 and self._epoch is not None:
            self._epoch += 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hold(trainer, False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = self._epoch

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._epoch = checkpoint.get(_KEY)

    def _place(self, trainer: Trainer) -> None:
        """Put each sampler at the next batch that Lightning will ask for."""
        assert self._epoch is not None
        batches = _batches_done(trainer)
        for loader, sampler in _samplers(trainer):
            # A loader shorter than the others is cycled.
            done = batches % len(loader) if batches else 0
            cutter = nesting(loader)[1]
            size = 1 if cutter is sampler else getattr(cutter, "batch_size", 0) or 0
            sampler.load_state_dict({"epoch": self._epoch + (not batches), "position": done * size})

    def _hold(self, trainer: Trainer, held: bool) -> None:
        self._held = held
        for _, sampler in _samplers(trainer):
            sampler.passes.held = held


def _batches_done(trainer: Trainer) -> int:
    """Of the epoch that Lightning is about to continue; 0 if its next batch begins one."""
    loop: Any = trainer.fit_loop.epoch_loop
    batches = loop.batch_progress.current.processed
    return batches if loop.restarting and batches < trainer.num_training_batches else 0


def _samplers(trainer: Trainer) -> list[tuple[DataLoader[Any], EpochSampler]]:
    loaders = trainer.fit_loop._combined_loader
    found = ((loader, nesting(loader)[-1]) for loader in (loaders.flattened if loaders else ()))
    return [
        (loader, sampler)
        for loader, sampler in found
        if isinstance(loader, DataLoader) and isinstance(sampler, EpochSampler)
    ]


def _require_samplers_kept(trainer: Trainer) -> None:
    """Under DDP, Lightning rebuilds a batch sampler around a sampler of its own."""
    given = trainer.fit_loop._data_source.instance
    ours = isinstance(given, DataLoader) and isinstance(nesting(given)[-1], EpochSampler)
    if ours and not _samplers(trainer) and not trainer.overfit_batches:  # type: ignore[attr-defined]
        raise ValueError(
            f"Lightning has replaced the {type(nesting(given)[-1]).__name__} inside the batch "
            "sampler with its own. Pass use_distributed_sampler=False to the Trainer."
        )
