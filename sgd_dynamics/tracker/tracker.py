"""The tracker: when to measure, and what becomes of each measurement."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.callbacks import Callback, defaults
from sgd_dynamics.callbacks.context import START
from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.model.calling import Forward
from sgd_dynamics.objective.model.parameters import Selection
from sgd_dynamics.run import Outcome, Record, Run, Summary
from sgd_dynamics.stability import Setting
from sgd_dynamics.tracker.checks import (
    check_model_and_loss,
    checked_callbacks,
    checked_loggers,
    plain_config,
    require_same_sizes,
)
from sgd_dynamics.tracker.data import TrainingData
from sgd_dynamics.tracker.grid import Every, make_grid
from sgd_dynamics.tracker.journal import Journal, Logger
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.measurement import Moment, measure
from sgd_dynamics.tracker.steps import StepHooks, plain_optimizer


class Tracker:
    """Attaches to `optimizer.step()` and measures the model, without changing its training.

        with sgd.track(model, optimizer, loss_fn, loader, every=50, log_dir="runs/a") as tracker:
            ...  # your loop
        print(tracker.summary())

    Args:
        loader: the training `DataLoader` or list of batches, or a `Dataset` or tensors (x, y) with
            `batch_size`. It is read now and never advanced.
        every: steps between measurements, "epoch", or a list of steps. With None the gap doubles
            from 8 until measuring adds about a quarter to training. The first step and the last
            are always measured.
        log_dir: a folder for records.jsonl, run.json and TensorBoard's events.
        callbacks: functions from a `Context` to a dict of values; None is `callbacks.defaults()`.
        examples: the size of the fixed random subset that is measured, None for all.
        accumulate: batches whose gradients make one step.
        batch_size: examples in one batch on one rank, where the loader does not tell.
        parameters, forward, memory: as for `Objective`.
        steps_per_epoch: k, where the loop does not take the whole loader.
        sampler: the sampler of a loop that cuts its own batches, to name the scheme.
        prepare: what the loop does to each batch before the model sees it; applied once.
        config: your hyperparameters (a dict, dataclass or argparse namespace), stored with the run.
        seed: picks the subset.
        distributed: whether all ranks measure together; by default they do, if there are several.
        averages_batches: whether the loop divides by `accumulate` a loss that is a sum.
        loggers: functions that are each called with every finished record, such as `wandb.log`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: Callable[[Any, Any], Tensor],
        loader: Any,
        *,
        every: Every = None,
        log_dir: str | os.PathLike[str] | None = None,
        callbacks: Iterable[Callback] | None = None,
        examples: int | None = 2048,
        accumulate: int = 1,
        batch_size: int | None = None,
        parameters: Selection = None,
        forward: Forward | None = None,
        memory: int | None = None,
        steps_per_epoch: int | None = None,
        sampler: Any = None,
        prepare: Callable[[Any], Any] | None = None,
        config: Any = None,
        seed: int = 0,
        distributed: bool | None = None,
        averages_batches: bool = False,
        loggers: Iterable[Logger] = (),
    ) -> None:
        check_model_and_loss(model, loss_fn)
        self._model, self._optimizer = model, plain_optimizer(optimizer)
        self._callbacks = checked_callbacks(defaults() if callbacks is None else callbacks)
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        together = ranks > 1 and distributed is not False
        path = None if log_dir is None else Path(log_dir).expanduser().absolute()
        batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
        data = TrainingData(
            loader,
            examples=examples,
            batch_size=batch_size,
            accumulate=whole_number("accumulate", accumulate, minimum=1),
            ranks=ranks,
            sampler=sampler,
            seed=seed,
            prepare=prepare,
            device=next(model.parameters()).device,
            batch_norm=batch_norm,
        )
        if not isinstance(parameters, str | Tensor | None):
            parameters = list(parameters)  # It may be an iterator, and is needed many times.
        options = {"forward": forward, "parameters": parameters, "memory": memory}
        summed = data.rank_batch_size // (accumulate if averages_batches else 1)
        self._loss = LoopLoss(model, loss_fn, data, summed, {**options, "distributed": together})

        setting = data.setting(type(self._optimizer).__name__)
        if steps_per_epoch is not None:
            steps = whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
            setting = replace(setting, steps_per_epoch=steps)
        run = Run(setting, config=plain_config(config), path=path)
        self._journal = Journal(run, checked_loggers(loggers), not (together and dist.get_rank()))
        self.step = 0
        self._grid = make_grid(every, setting, model)
        self._next_step = math.inf
        self._callback_state: dict[str, Any] = {}
        self._weights_before: dict[Tensor, Tensor] | None = None
        self._closed_state: dict[str, Any] | None = None
        self._started = False
        self._rate_factor = 1.0
        self._hooks = StepHooks(model, self._optimizer, self._before_step, self._after_step)

    @property
    def run(self) -> Run:
        return self._journal.run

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
        """The frozen examples that are measured."""
        return self._loss.data.examples

    def note(self, *notes: str) -> None:
        """Add caveats to the verdict."""
        self._journal.note(*notes)

    def start_at(self, step: int) -> None:
        """Count from `step`, for training that is resumed without a tracker's state."""
        self.step = whole_number("step", step, minimum=0)

    def describe(self, **changes: Any) -> None:
        """Correct fields of the run's `Setting` that the data cannot tell."""
        self.run.setting = replace(self.run.setting, **changes)

    def scale_loss(self, factor: float) -> None:
        """Measure `factor` times the loss, for a loop whose steps descend that multiple of it."""
        self._loss = replace(self._loss, factor=positive("factor", factor))
        self.note(f"A step descends {factor:g} times the loss, and that is what was measured.")

    def scale_rate(self, factor: float) -> None:
        """For such a loop too: measure the loss as it is, and put `factor` into the criteria."""
        self._rate_factor = positive("factor", factor)
        self.note(f"A step descends {factor:.3g} times the loss, and the criteria allow for it.")

    def summary(self) -> Summary:
        """The events so far; printing it gives the verdict."""
        return self.run.summary()

    def measure(self) -> Record:
        """Measure now and return the record, which replaces any other of this step."""
        if self._closed_state is not None:
            raise RuntimeError("This tracker is closed. Call measure() before close().")
        return self._measure()

    def close(self, outcome: Outcome = "finished", *, measure: bool = True) -> None:
        """Detach and write the verdict, after measuring a "finished" or "diverged" run's end."""
        if outcome not in ("finished", "diverged", "interrupted", "failed"):
            raise ValueError(f"{outcome!r} is not one of finished, diverged, interrupted, failed.")
        if self._closed_state is not None:
            return
        self._hooks.remove()
        # An unbroken run would not measure here, so a resumed one must not remember it.
        self._closed_state = self._state()
        self.run.outcome = "interrupted"
        try:
            measured = self.records and self.records[-1]["step"] == self.step
            if measure and outcome in ("finished", "diverged") and not measured:
                self._measure()
            self.run.outcome = "diverged" if self.diverged else outcome
        finally:
            self._journal.write(end=self.step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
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
        saved = Setting.from_stored(state["setting"])
        require_same_sizes(saved, self.run.setting)
        state = _copied(state)
        run = replace(self.run, setting=saved, records=state["records"], notes=state["notes"])
        self._journal.resume(state["id"], run)
        self.step, self._callback_state = state["step"], state["callbacks"]
        self._hooks.load_state_dict(state["latest_step"])

    def _state(self) -> dict[str, Any]:
        state = {
            "id": self._journal.identity,
            "step": self.step,
            "setting": asdict(self.run.setting),
            "records": self.records,
            "notes": self.run.notes,
            "callbacks": self._callback_state,
            "latest_step": self._hooks.state_dict(),
        }
        return _copied(state)

    # Steps

    def _before_step(self) -> None:
        if not self._started:
            if self.step == 0 or not self.records:
                self._measure()
            else:
                self._journal.write()
            self._started, self._next_step = True, self._grid(self.step)
        if self.step + 1 >= self._next_step:
            trained = (p for p in self._model.parameters() if p.requires_grad)
            self._weights_before = {p: p.detach().clone() for p in trained}

    def _after_step(self) -> None:
        self.step += 1
        if self.step >= self._next_step:
            self._next_step = self._grid(self.step)
            weights_before, self._weights_before = self._weights_before, None
            self._measure(weights_before)

    def _measure(self, weights_before: dict[Tensor, Tensor] | None = None) -> Record:
        self._journal.claim()
        hooks = self._hooks
        moment = Moment(
            self.step, self._model, self._optimizer, hooks.groups, weights_before, self._rate_factor
        )
        objective_on = partial(self._loss.objective, hooks.present_modes())
        measurement = measure(objective_on, self._callbacks, self.run, moment, self._callback_state)
        self._journal.add(measurement)
        return measurement.record


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy that shares the warm starts, which are large and never changed in place."""
    starts = (value for key, value in state["callbacks"].items() if str(key).startswith(START))
    return copy.deepcopy(dict(state), {id(vectors): vectors for vectors in starts})


def outcome_of(kind: type[BaseException] | None) -> Outcome:
    """How a run ends that was left by this exception, or by none."""
    if kind is None:
        return "finished"
    return "failed" if issubclass(kind, Exception) else "interrupted"
