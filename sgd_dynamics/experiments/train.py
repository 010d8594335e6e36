"""One whole run: train, measure, checkpoint, and resume after a kill."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.nn.modules.batchnorm import _BatchNorm

import sgd_dynamics as sgd
from sgd_dynamics.experiments import distributed
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.checkpoint import CHECKPOINT_FILE, save_checkpoint
from sgd_dynamics.experiments.config import TrainConfig, check_choice
from sgd_dynamics.experiments.data import Data, load_data
from sgd_dynamics.experiments.evaluation import evaluate
from sgd_dynamics.experiments.folder import checkpoint_to_resume, make_folder, plain_options
from sgd_dynamics.experiments.loop import Loop, backpropagate
from sgd_dynamics.experiments.models import LOSSES
from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.isolation import seed_streams
from sgd_dynamics.progress import training_bar
from sgd_dynamics.run import Summary, blew_up, holds_run
from sgd_dynamics.samplers import SAMPLERS
from sgd_dynamics.seeds import derive_seed

if TYPE_CHECKING:
    from sgd_dynamics.tracker import Tracker

__all__ = ["Outcome", "build_loop", "milestones", "train"]

log = logging.getLogger(__name__)

_MILESTONES = 50
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Outcome:
    """How a run ended: `status` is "finished", "diverged" or "interrupted".

    `metrics` has a finished run's loss and accuracy on all training and test examples. `summary` is
    None if nothing was measured.
    """

    status: str
    out: Path
    step: int
    summary: Summary | None
    metrics: dict[str, float]


def train(
    config: TrainConfig,
    *,
    data: Data | None = None,
    callbacks: Sequence[Any] | None = None,
    progress: bool = False,
) -> Outcome:
    """Run `config`, writing records, TensorBoard events and a checkpoint to `config.out`.

    `data` saves loading it again for each of many runs, and `callbacks` replaces the default set.
    Ctrl-C is not raised: it gives the status "interrupted".
    """
    check_choice("--sampler", config.sampler, SAMPLERS)
    device = distributed.usable_device(config.device)
    with distributed.first_rank_first():
        checkpoint = checkpoint_to_resume(config)
        data = data or load_data(config, device)
    if checkpoint is not None and checkpoint["checksum"] != data.checksum:
        raise ValueError(
            f"The examples in {config.data} have changed since the run in {config.out} began. "
            "Restore them, or choose another --out."
        )
    with untouched(device):
        training = _Training(config, data, callbacks)
        return training.run(checkpoint, progress and distributed.rank() == 0)


def milestones(epochs: int, steps_per_epoch: int) -> list[int]:
    """About fifty steps up to the last: ends of epochs, and steps between them if there are few."""
    if 3 * epochs >= 2 * _MILESTONES:
        gap = round(epochs / _MILESTONES)
        return [epoch * steps_per_epoch for epoch in (*range(gap, epochs, gap), epochs)]
    parts = min(round(_MILESTONES / epochs), steps_per_epoch)
    return [part * steps_per_epoch // parts for part in range(1, epochs * parts + 1)]


class _Training:
    """A loop with its tracker and folder. It is checkpointed at the start and at each milestone."""

    def __init__(self, config: TrainConfig, data: Data, callbacks: Sequence[Any] | None) -> None:
        self.config, self.data, self.callbacks = config, data, callbacks
        self.loop = build_loop(config, data)
        self.loop.backward = _choose_backward(config, self.loop, data)
        self.milestones = milestones(config.epochs, self.loop.steps_per_epoch)
        self.out = distributed.from_first_rank(distributed.rank() == 0 and make_folder(config))
        self.tracker: Tracker | None = None
        self.metrics: dict[str, float] = {}
        self.first_loss = math.inf

    def run(self, checkpoint: dict[str, Any] | None, progress: bool) -> Outcome:
        if checkpoint is not None:
            self.loop.load_state_dict(checkpoint)
            self.first_loss = checkpoint["first_loss"]
            if checkpoint["status"] == "diverged" or self.loop.step == self.milestones[-1]:
                self.metrics = checkpoint["metrics"]
                return self._outcome(checkpoint["status"])
        if progress:
            log.info(self._description())
        self._attach(checkpoint)
        status = "failed"
        try:
            status = self._train(progress)
        except KeyboardInterrupt:
            status = "interrupted"
        finally:
            self._close(status)
        # Ctrl-C may have come in the middle of an update, so the last checkpoint stays.
        if status != "interrupted":
            self._save(status)
        return self._outcome(status)

    def _attach(self, checkpoint: dict[str, Any] | None) -> None:
        config, loop = self.config, self.loop
        if config.every != "never":
            callbacks = sgd.callbacks.defaults() if self.callbacks is None else self.callbacks
            self.tracker = sgd.track(
                loop.model,
                loop.optimizer,
                LOSSES[config.loss],
                self.data.train,
                every=None if config.every == "auto" else config.every or self.milestones,
                log_dir=self.out,
                callbacks=[*callbacks, self._accuracy],
                examples=None if config.examples == "all" else config.examples,
                batch_size=None if loop.full_batch else loop.batch_size // distributed.world_size(),
                sampler=loop.sampler,
                config=plain_options(config),
            )
        if checkpoint is None:
            self._save("running")
        elif self.tracker is not None:
            self.tracker.load_state_dict(checkpoint["tracker"])

    def _train(self, progress: bool) -> str:
        loop, last = self.loop, self.milestones[-1]
        with training_bar(loop, self.config.epochs, shown=progress) as show:
            for milestone in (step for step in self.milestones if step > loop.step):
                self._reseed()
                for loss in map(float, loop.run(milestone)):
                    show(loss, self._stability_ratio())
                    if loop.step == 1:
                        self.first_loss = loss
                    if not math.isfinite(loss) or (self.tracker and self.tracker.diverged):
                        return "diverged"
                if milestone < last:
                    self._save("running")
        return self._judge(loss)

    def _judge(self, last_loss: float) -> str:
        """With bounded gradients, as under cross-entropy, a loss can blow up and stay finite."""
        metrics = evaluate(self.loop.model, LOSSES[self.config.loss], self.data)
        loss = metrics["train/loss"].value
        # One hard batch, or batch norm's lagging statistics, can raise one of the two alone.
        blown_up = blew_up(self.first_loss, min(loss, last_loss) if math.isfinite(loss) else loss)
        if distributed.from_first_rank(blown_up):
            return "diverged"
        self.metrics = {key: estimate.value for key, estimate in metrics.items()}
        return "finished"

    def _close(self, status: Any) -> None:
        if self.tracker is not None:
            self.tracker.close(status)
        if status == "failed" and self.loop.step == 0 and not holds_run(self.out):
            # Nothing has happened yet, so the corrected command may use the same folder.
            (self.out / CHECKPOINT_FILE).unlink(missing_ok=True)

    def _reseed(self) -> None:
        """Seeding anew at each checkpoint lets dropout resume with no random state to save."""
        seed = derive_seed(self.config.seed, distributed.rank(), self.loop.step)
        seed_streams(seed, self.data.train[0].device)

    def _accuracy(self, context: Any) -> dict[str, Any]:
        """A callback. Scoring all examples at every measurement could outweigh a short run."""
        everything = self.config.examples == "all" or context.step == self.milestones[-1]
        limit = None if everything else int(self.config.examples)
        return evaluate(self.loop.model, LOSSES[self.config.loss], self.data, limit)

    def _stability_ratio(self) -> float | None:
        return self.tracker.records[-1].get("stability/ratio") if self.tracker else None

    def _save(self, status: str) -> None:
        if distributed.rank() != 0:
            return
        state = {
            **self.loop.state_dict(),
            "tracker": self.tracker and self.tracker.state_dict(),
            "options": plain_options(self.config),
            "classes": self.data.classes,
            "checksum": self.data.checksum,
            "first_loss": self.first_loss,
            "status": status,
            "metrics": self.metrics,
        }
        save_checkpoint(self.out, state)

    def _outcome(self, status: str) -> Outcome:
        if self.tracker is not None:
            summary = self.tracker.summary() if self.tracker.records else None
        else:
            summary = None if self.config.every == "never" else sgd.load_run(self.out).summary()
        return Outcome(status, self.out, self.loop.step, summary, self.metrics)

    def _description(self) -> str:
        config, loop, data = self.config, self.loop, self.data
        inputs, _ = data.train
        tests = len(data.test[1]) if data.test else 0
        parameters = sum(parameter.numel() for parameter in loop.model.parameters())
        start = f"Resuming at step {loop.step:,} of" if loop.step else "Training for"
        return (
            f"{config.data}: {len(inputs):,} training and {tests:,} test examples of shape "
            f"{'×'.join(map(str, inputs.shape[1:]))}, {len(data.classes)} classes\n"
            f"{config.model}: {parameters:,} parameters, {config.loss} loss, {config.optimizer} at "
            f"rate {config.rate:g}\n{start} {self.milestones[-1]:,} steps in {self.out}"
        )


def _choose_backward(config: TrainConfig, loop: Loop, data: Data) -> Any:
    """Share each batch between the ranks, and cut up one that might not fit in memory."""
    ranks = distributed.world_size()
    if not loop.full_batch and loop.batch_size % ranks:
        raise ValueError(f"--batch-size must be a multiple of the {ranks} processes that share it.")
    # Cutting a batch changes its loss if examples interact, as they may in a user's model.
    batch_norm = any(isinstance(module, _BatchNorm) for module in loop.model.modules())
    whole = batch_norm or ":" in config.model
    chunk = loop.batch_size if whole else max(1, _CHUNK_VALUES // data.train[0][0].numel())
    if ranks == 1 and loop.batch_size <= chunk:
        return backpropagate
    return partial(distributed.backpropagate_in_parts, chunk=chunk)
