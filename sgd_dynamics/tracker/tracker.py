"""The tracker: what a user hands it, and what it hands back."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, IterableDataset

from sgd_dynamics.arguments import local_folder, positive, whole_number
from sgd_dynamics.callbacks import Callback, defaults
from sgd_dynamics.callbacks.context import START
from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.model.calling import Forward, LossFn
from sgd_dynamics.objective.model.parameters import Selection
from sgd_dynamics.objective.sharded.layout import is_fully_sharded
from sgd_dynamics.run import Outcome, Record, Run, Summary, plain_config
from sgd_dynamics.tracker.checks import (
    check_model_and_loss,
    checked_accuracy,
    checked_callbacks,
    checked_loggers,
    require_same_sizes,
)
from sgd_dynamics.tracker.data import TrainingData
from sgd_dynamics.tracker.follower import Follower
from sgd_dynamics.tracker.grid import Every
from sgd_dynamics.tracker.journal import Journal, Logger
from sgd_dynamics.tracker.loop_loss import LoopLoss, factor_note
from sgd_dynamics.tracker.sharded import ShardedLoss, check_sharded
from sgd_dynamics.tracker.steps import plain_optimizers
from sgd_dynamics.tracker.subject import Subject


class Tracker:
    """Attaches to `optimizer.step()` and measures the model, without changing its training.

        with sgd.track(model, optimizer, loss_fn, loader, every=50, log_dir="runs/a") as tracker:
            ...  # your loop
        print(tracker.summary())

    Most runs need no option but `every` and `log_dir`.

    Args:
        model: the network, which may be compiled or wrapped for several processes.
        optimizer: one, or a list of those that train the model. With None, call `measure()`.
        loss_fn: (output, target) -> loss, or None if the model returns its loss.
        loader: the training `DataLoader` or list of batches, or a `Dataset` or tensors (x, y) with
            `batch_size`, or a function that gives a batch. It is never advanced, and is read
            again at a measurement if it has changed.
        every: steps between measurements, "epoch", or a list of steps. With None the gap grows
            until measuring adds little to training. The first and last steps are always measured.
        log_dir: a folder for the records and TensorBoard's events.
        config: your hyperparameters (a dict, dataclass or argparse namespace), stored with the run.
        loggers: functions that are each called with every finished record, such as `wandb.log`.
        callbacks: functions from a `Context` to a dict of values; None is `callbacks.defaults()`.
        examples: "auto" for as many as `accuracy` needs, a fixed subset's size, or None for all.
        accuracy: the relative error that "auto" aims at, for sharpness and the traces.
        forward: (model, batch) -> (output, target), if a batch is not a pair for model(x) and y.
        prepare: what the loop does to each batch before the model sees it; applied once.
        batch_size: examples in one batch on one rank, where the loader does not tell.
        sampler: the sampler of a loop that cuts its own batches, to name the scheme.
        steps_per_epoch: how many steps make an epoch, if the loop does not take the whole loader.
        parameters: the weights to measure, as for `Objective`.
        dropout: whether dropout stays on, with one draw of its masks for each measurement.
        memory: bytes for graphs and per-example gradients, as for `Objective`.
        seed: picks the examples that are measured.
        distributed: whether all ranks measure together; by default they do, if there are several.
        check_loop: whether to compare all this with the loop's first steps. The check infers the
            accumulation and a factor on the loss, and raises if the inputs or the loss differ.
        accumulate: batches whose gradients make one step, if the check is not to count them.
        averages_batches: whether the loop divides by `accumulate` a loss that is a sum.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        loss_fn: LossFn,
        loader: Any,
        *,
        # The common options
        every: Every = None,
        log_dir: str | os.PathLike[str] | None = None,
        config: Any = None,
        loggers: Iterable[Logger] = (),
        callbacks: Iterable[Callback] | None = None,
        examples: int | Literal["auto"] | None = "auto",
        accuracy: float = 0.05,
        # Where the loop does more than loss_fn(model(x), y) on a loader's batches
        forward: Forward | None = None,
        prepare: Callable[[Any], Any] | None = None,
        batch_size: int | None = None,
        sampler: Any = None,
        steps_per_epoch: int | None = None,
        # Seldom needed
        parameters: Selection = None,
        dropout: bool = True,
        memory: int | None = None,
        seed: int = 0,
        distributed: bool | None = None,
        check_loop: bool = True,
        # Inferred, unless the loop is not checked
        accumulate: int | None = None,
        averages_batches: bool = False,
    ) -> None:
        check_model_and_loss(model, loss_fn)
        optimizers = plain_optimizers(optimizer)
        callbacks = checked_callbacks(defaults() if callbacks is None else callbacks)
        if sharded := is_fully_sharded(model):
            check_sharded(model, callbacks, distributed)
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        together = ranks > 1 and distributed is not False
        subject = Subject(model, loss_fn, forward)
        read = partial(
            TrainingData,
            loader,
            examples=examples,
            batch_size=batch_size,
            accumulate=accumulate,
            ranks=ranks,
            sampler=sampler,
            seed=seed,
            prepare=prepare,
            device=next(model.parameters()).device,
            together=together,
            independent=subject.is_independent,
            steep=subject.has_steep_examples,
        )
        if not isinstance(parameters, str | Tensor | None):
            parameters = list(parameters)  # It may be an iterator, and is needed many times.
        uncut = isinstance(loader, tuple | Mapping | Tensor | Dataset)
        uncut = uncut or (isinstance(loader, list) and batch_size is not None)
        self._loss = (ShardedLoss if sharded else LoopLoss)(
            subject,
            optimizers,
            read,
            {
                "parameters": parameters,
                "memory": memory,
                "dropout": dropout,
                "distributed": together,
            },
            ranks=ranks,
            averages_batches=averages_batches,
            told_batch_size=uncut and not isinstance(loader, IterableDataset),
        )
        collate = getattr(loader, "collate_fn", None)
        self._loss.sources = getattr(loader, "dataset", loader), collate, prepare
        self._loss.keeps_workers = getattr(loader, "persistent_workers", False)
        self._loss.batch_sampler = getattr(loader, "batch_sampler", None)
        if steps_per_epoch is not None:
            steps = whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
            self._loss.described["steps_per_epoch"] = steps
        path = None if log_dir is None else local_folder("log_dir", log_dir)
        run = Run(self._loss.setting(), config=plain_config(config), path=path)
        self._journal = Journal(run, checked_loggers(loggers), not (together and dist.get_rank()))
        self._closed_state: dict[str, Any] | None = None
        self._follower = Follower(
            self._loss,
            self._journal,
            callbacks,
            every=every,
            accuracy=checked_accuracy(accuracy),
            seed=seed,
            check_loop=check_loop,
            on_refusal=partial(self.close, "failed"),
        )

    @property
    def run(self) -> Run:
        return self._journal.run

    @property
    def step(self) -> int:
        """The optimizer steps so far."""
        return self._follower.step

    @step.setter
    def step(self, step: int) -> None:
        self._follower.step = whole_number("step", step, minimum=0)

    @property
    def records(self) -> list[Record]:
        """One flat dict for each measured step."""
        return self.run.records

    @property
    def diverged(self) -> bool:
        """Whether the loss was not finite at the latest measurement."""
        return bool(self.records) and not math.isfinite(self.records[-1].get("probe/loss", 0))

    @property
    def examples(self) -> Examples:
        """The examples that were last measured."""
        return self._loss.data.examples

    def note(self, *notes: str) -> None:
        """Add caveats to the verdict."""
        self.run.note(*notes)

    def start_at(self, step: int) -> None:
        """Count from `step`, for training that is resumed without a tracker's state."""
        self.step = step

    def describe(self, **changes: Any) -> None:
        """Correct fields of the run's `Setting` that the data cannot tell."""
        self.run.setting = replace(self.run.setting, **changes)
        self._loss.described |= changes

    def observe(self, loss: Tensor | float | None = None, batch: Any = None) -> None:
        """Hand over each batch before the model sees it, for update/batch_ratio and the check.

        Its loss is needed only where the loop does not call `backward()` on it.
        """
        if self._closed_state is None and loss is not None:
            self._follower.watcher.sensor.tell(loss)
        if self._closed_state is None and batch is not None:
            self._follower.batches.append(batch)
            self._follower.check.tell(batch)

    def scale_loss(self, factor: float) -> None:
        """Measure `factor` times the loss, for a loop whose steps descend that multiple of it."""
        self._loss.told_factor = positive("factor", factor)
        self.note(factor_note(factor))

    def scale_rate(self, factor: float) -> None:
        """For such a loop too: measure the loss as it is, and put `factor` into the criteria."""
        self._loss.rate_factor = positive("factor", factor)
        self.note(f"A step descends {factor:.3g} times the loss, and the criteria allow for it.")

    def summary(self) -> Summary:
        """The events so far; printing it gives the verdict."""
        return self.run.summary()

    def measure(self, *, criteria: bool = True) -> Record:
        """Measure now and return the record, which replaces any other of this step.

        Without `criteria` the optimizer is left out, for weights whose state it does not hold.
        """
        if self._closed_state is not None:
            raise RuntimeError("This tracker is closed. Call measure() before close().")
        return self._follower.measure(criteria=criteria)

    def close(self, outcome: Outcome = "finished", *, measure: bool = True) -> None:
        """Detach and write the verdict, after measuring a "finished" or "diverged" run's end."""
        if outcome not in ("finished", "diverged", "interrupted", "failed"):
            raise ValueError(f"{outcome!r} is not one of finished, diverged, interrupted, failed.")
        if self._closed_state is not None:
            return
        self._follower.detach()
        # An unbroken run would not measure here, so a resumed one must not remember it.
        self._closed_state = self._state()
        self.run.outcome = "interrupted"
        try:
            if measure and outcome in ("finished", "diverged"):
                self._follower.measure_at_the_end()
            self.run.outcome = "diverged" if self.run.diverged else outcome
        finally:
            self._follower.finish()
            self._journal.send()
            self._journal.write(end=self.step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.run.outcome == "failed" and self.run.doubts:  # The loop went on.
            warnings.warn(f"Nothing was measured. {self.run.doubts[0]}", RuntimeWarning, 2)
        self.close(outcome_of(kind))

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs, as tensors and plain values that `weights_only` loads."""
        if not self._journal.resumable:
            self._journal.resumable = True
            self._journal.write()
        return _copied(self._closed_state) if self._closed_state else self._state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, before the first step. The folder is then cut back to it."""
        if self.records or self._closed_state is not None:
            raise RuntimeError("Load the state into a new tracker, before the first step.")
        state, loss = _copied(state), self._loss
        run = self.run.restored(state)
        loss.load_state_dict(state, run.setting)
        require_same_sizes(run.setting, loss.setting())
        self._journal.resume(state["id"], run)
        self._follower.load_state_dict(state)

    def _state(self) -> dict[str, Any]:
        parts = self.run.state_dict() | self._loss.state_dict() | self._follower.state_dict()
        return _copied({"id": self._journal.identity, **parts})


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy that shares the rows and the warm starts, which never change in place."""
    starts = (value for key, value in state["callbacks"].items() if str(key).startswith(START))
    shared = {id(vectors): vectors for vectors in starts}
    rows = {id(state[key]): list(state[key]) for key in ("records", "watched") if key in state}
    return copy.deepcopy(dict(state), shared | rows)


def outcome_of(kind: type[BaseException] | None) -> Outcome:
    """How a run ends that was left by this exception, or by none."""
    if kind is None:
        return "finished"
    return "failed" if issubclass(kind, Exception) else "interrupted"
