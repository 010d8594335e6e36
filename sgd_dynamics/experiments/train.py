"""One whole run: train, measure, checkpoint, and resume after a kill."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from sgd_dynamics.experiments import distributed
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.checkpoint import CHECKPOINT_FILE, keep_checkpoint, save_checkpoint
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data, load_data
from sgd_dynamics.experiments.evaluation import SCORES, evaluate
from sgd_dynamics.experiments.folder import (
    check_same_marks,
    checkpoint_to_resume,
    continued,
    make_folder,
    marks,
    plain_options,
)
from sgd_dynamics.experiments.loop import Loop, backpropagate
from sgd_dynamics.experiments.recipe import loss_function
from sgd_dynamics.experiments.tracking import attach, expected_cost, milestones
from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.random_streams import seed_training
from sgd_dynamics.progress import training_bar
from sgd_dynamics.run import Summary, blew_up, hold_folder, holds_run, load_run
from sgd_dynamics.samplers import check_scheme_name
from sgd_dynamics.seeds import derive_seed
from sgd_dynamics.tracker import Tracker

log = logging.getLogger(__name__)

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
    check_scheme_name(config.sampler)
    device = distributed.usable_device(config.device)
    with ExitStack() as held:

        def claim(create: bool) -> tuple[Path, dict[str, Any] | None] | None:
            if not (create or (config.out is not None and Path(config.out).expanduser().exists())):
                return None
            out = make_folder(config)
            held.enter_context(hold_folder(out))
            return out, checkpoint_to_resume(config, out)

        # A folder in use is refused before the data is read, and a mistake makes no new folder.
        claimed = distributed.on_first_rank(partial(claim, create=False))
        with distributed.first_rank_first():
            data = data or load_data(config, device)
        held.enter_context(untouched(device))
        loop = build_loop(config, data)
        loop.backward = _choose_backward(config, loop, data)
        out, checkpoint = claimed or distributed.on_first_rank(partial(claim, create=True))
        if checkpoint is not None:
            config = continued(config, checkpoint)
            check_same_marks(config, checkpoint, data)
        training = _Training(config, data, loop, out, callbacks)
        return training.run(checkpoint, progress and distributed.rank() == 0)


class _Training:
    """A loop with its tracker and folder. It is checkpointed at the start and at each milestone."""

    def __init__(
        self,
        config: TrainConfig,
        data: Data,
        loop: Loop,
        out: Path,
        callbacks: Sequence[Any] | None,
    ) -> None:
        self.config, self.data, self.loop = config, data, loop
        self.out, self.callbacks = out, callbacks
        self.milestones = milestones(config.epochs, loop.steps_per_epoch)
        self.tracker: Tracker | None = None
        self.metrics: dict[str, float] = {}
        self.first_loss, self.marks = math.inf, marks(config, data)

    def run(self, checkpoint: dict[str, Any] | None, progress: bool) -> Outcome:
        if checkpoint is not None:
            self.loop.load_state_dict(checkpoint)
            self.first_loss = checkpoint["first_loss"]
            if checkpoint["status"] == "diverged" or self.loop.step == self.milestones[-1]:
                self.metrics = checkpoint["metrics"]
                return self._outcome(checkpoint["status"])
        if progress:
            log.info(self._description())
        if self.config.every != "never":
            stored = checkpoint and checkpoint["tracker"]
            self.tracker = attach(
                self.config, self.data, self.loop, self.out, self.callbacks, stored
            )
            if progress:
                log.info(expected_cost(self.config, self.loop, self.tracker.run.setting))
        status = "failed"
        try:
            if checkpoint is None:
                self._save("running")
            status = self._train(progress)
        except KeyboardInterrupt:
            status = "interrupted"
        except SystemExit:  # As when Slurm pre-empts the job.
            status = "interrupted"
            raise
        finally:
            self._close(status)
        # Ctrl-C may have come in the middle of an update, so the last checkpoint stays.
        if status != "interrupted":
            self._save(status)
        return self._outcome(status)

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
        metrics = self._scores()
        loss = metrics["train/loss"]
        # One hard batch, or batch norm's lagging statistics, can raise one of the two alone.
        blown_up = blew_up(self.first_loss, min(loss, last_loss) if math.isfinite(loss) else loss)
        if distributed.from_first_rank(blown_up):
            return "diverged"
        self.metrics = metrics
        return "finished"

    def _scores(self) -> dict[str, float]:
        """On all examples. A measurement at the last step has already found them."""
        record = self.tracker.records[-1] if self.tracker else {}
        if record.get("step") == self.loop.step and "train/loss" in record:
            return {key: record[key] for key in SCORES if key in record}
        found = evaluate(self.loop.model, loss_function(self.config), self.data)
        return {key: estimate.value for key, estimate in found.items()}

    def _close(self, status: Any) -> None:
        if self.tracker is not None:
            self.tracker.close(status)
        if status == "failed" and self.loop.step == 0 and not holds_run(self.out):
            # Nothing has happened yet, so the corrected command may use the same folder.
            (self.out / CHECKPOINT_FILE).unlink(missing_ok=True)

    def _reseed(self) -> None:
        """Seeding anew at each checkpoint lets dropout resume with no random state to save."""
        seed = derive_seed(self.config.seed, distributed.rank(), self.loop.step)
        seed_training(seed, self.data.train[0].device)

    def _stability_ratio(self) -> float | None:
        return self.tracker.records[-1].get("stability/ratio") if self.tracker else None

    def _save(self, status: str) -> None:
        if distributed.rank() != 0:
            return
        state = {
            **self.loop.state_dict(),
            "tracker": self.tracker and self.tracker.state_dict(),
            "options": plain_options(self.config),
            **self.marks,
            "first_loss": self.first_loss,
            "status": status,
            "metrics": self.metrics,
        }
        if self.config.keep_checkpoints:
            keep_checkpoint(self.out, state)
        save_checkpoint(self.out, state)

    def _outcome(self, status: str) -> Outcome:
        if self.tracker is not None:
            summary = self.tracker.summary() if self.tracker.records else None
        else:
            summary = None if self.config.every == "never" else load_run(self.out).summary()
        return Outcome(status, self.out, self.loop.step, summary, self.metrics)

    def _description(self) -> str:
        config, loop, data = self.config, self.loop, self.data
        parameters = sum(parameter.numel() for parameter in loop.model.parameters())
        start = f"Resuming at step {loop.step:,} of" if loop.step else "Training for"
        return (
            f"{config.data}: {data.describe()}\n"
            f"{config.model}: {parameters:,} parameters, {config.loss} loss, {config.optimizer} at "
            f"rate {config.rate:g}, on {data.train[0].device}\n"
            f"{start} {self.milestones[-1]:,} steps in {self.out}"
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
