"""The tracker: when to measure, and what becomes of each measurement."""

import copy
import math
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.callbacks import Callback, Context, defaults
from sgd_dynamics.callbacks.context import START
from sgd_dynamics.callbacks.values import report_failure
from sgd_dynamics.objective import Examples, untouched
from sgd_dynamics.objective.model.snapshot import Forward, Selection
from sgd_dynamics.run import Outcome, Record, Run, Summary
from sgd_dynamics.run.writer import RunWriter
from sgd_dynamics.stability import Setting, read_update
from sgd_dynamics.tracker.checks import (
    check_model_and_loss,
    checked_callbacks,
    plain_config,
    require_same_sizes,
)
from sgd_dynamics.tracker.data import TrainingData
from sgd_dynamics.tracker.grid import Every, make_grid
from sgd_dynamics.tracker.probe import Measurement, Probe, caveats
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
    ) -> None:
        check_model_and_loss(model, loss_fn)
        self._model, self._optimizer = model, plain_optimizer(optimizer)
        self._callbacks = checked_callbacks(defaults() if callbacks is None else callbacks)
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        together = ranks > 1 and distributed is not False
        path = None if log_dir is None else Path(log_dir).expanduser().absolute()
        self._writer = RunWriter(path) if path and not (together and dist.get_rank()) else None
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
        self._probe = Probe(model, loss_fn, data, summed, {**options, "distributed": together})

        setting = data.setting(type(self._optimizer).__name__)
        if steps_per_epoch is not None:
            steps = whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
            setting = replace(setting, steps_per_epoch=steps)
        self.run = Run(setting, config=plain_config(config), path=path)
        self.step = 0
        self._grid = make_grid(every, setting, model)
        self._next_step = math.inf
        self._identity, self._resumable = uuid.uuid4().hex, False
        self._callback_state: dict[str, Any] = {}
        self._weights_before: dict[Tensor, Tensor] | None = None
        self._closed_state: dict[str, Any] | None = None
        self._started = False
        self._rate_factor = 1.0
        self._hooks = StepHooks(model, self._optimizer, self._before_step, self._after_step)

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
        return self._probe.data.examples

    def note(self, *notes: str) -> None:
        """Add caveats to the verdict."""
        self.run.notes += [note for note in notes if note not in self.run.notes]

    def scale_loss(self, factor: float) -> None:
        """Measure `factor` times the loss, for a loop whose steps descend that multiple of it."""
        self._probe = replace(self._probe, factor=positive("factor", factor))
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
            self._write(closing=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(outcome_of(kind))

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs, as tensors and plain values that `weights_only` loads."""
        if not self._resumable:
            self._resumable = True
            self._write()
        return _copied(self._closed_state) if self._closed_state else self._state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, before the first step. The folder is then cut back to it."""
        if self.records or self._closed_state is not None:
            raise RuntimeError("Load the state into a new tracker, before the first step.")
        saved = Setting(**state["setting"])
        require_same_sizes(saved, self.run.setting)
        state = _copied(state)
        run = replace(self.run, setting=saved, records=state["records"], notes=state["notes"])
        if self._writer:
            self._writer.claim(state["id"], run)
        self.run, self.step, self._callback_state = run, state["step"], state["callbacks"]
        self._identity, self._resumable = state["id"], True
        self._hooks.load_state_dict(state["latest_step"])

    def _state(self) -> dict[str, Any]:
        state = {
            "id": self._identity,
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
                self._write()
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
        if self._writer:
            self._writer.claim(self._identity, self.run)
        earlier = [record for record in self.records if record["step"] < self.step]
        groups = self._hooks.groups or self._optimizer.param_groups
        record = {
            "step": self.step,
            "epoch": self.step / self.run.setting.steps_per_epoch,
            "lr": float(groups[0].get("lr") or 0),
        }
        measurement = Measurement(record, strict=not earlier)
        with untouched(next(self._model.parameters()).device), measurement.guarded("measurement"):
            context = self._context(record, earlier, weights_before)
            measurement.take(context, self._callbacks)
            self.note(*caveats(context))
        self.records[:] = [*earlier, record]
        if self._writer:
            self._writer.keep(len(earlier))
        self._write(measurement.figures, strict=not earlier)
        return record

    def _context(
        self, record: Record, earlier: list[Record], weights_before: dict[Tensor, Tensor] | None
    ) -> Context:
        build = partial(self._probe.objective, self._hooks.present_modes())
        objective = build()
        parameters = list(objective.parameters.values())
        update = read_update(self._optimizer, parameters, objective.theta, self._hooks.groups)
        update = update and update.on_loss_times(self._rate_factor, objective.theta)
        self.run.setting = replace(self.run.setting, update=update.kind if update else "unknown")
        return Context(
            **record,
            setting=self.run.setting,
            model=self._model,
            optimizer=self._optimizer,
            objective=objective,
            update=update,
            records=earlier,
            state=self._callback_state,
            draws=self.run.path is not None,
            weights_before=weights_before,
            objective_on=build,
        )

    def _write(
        self, figures: Mapping[str, Any] | None = None, strict: bool = False, closing: bool = False
    ) -> None:
        if not (self._writer and self.records):
            return
        try:
            with untouched():  # TensorBoard and matplotlib are imported in here.
                self._writer.write(self.run, figures or {}, self._identity, self._resumable)
                if closing:
                    self._writer.finish(self.run, self.step)
        except Exception as error:
            if strict:
                self.records.clear()
                raise
            self.note(f"Writing to log_dir failed: {report_failure('Writing the run', error)}")


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy that shares the warm starts, which are large and never changed in place."""
    starts = (value for key, value in state["callbacks"].items() if str(key).startswith(START))
    return copy.deepcopy(dict(state), {id(vectors): vectors for vectors in starts})


def outcome_of(kind: type[BaseException] | None) -> Outcome:
    """How a run ends that was left by this exception, or by none."""
    if kind is None:
        return "finished"
    return "failed" if issubclass(kind, Exception) else "interrupted"
