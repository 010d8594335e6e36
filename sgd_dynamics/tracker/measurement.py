"""One measurement: from an objective, through the callbacks, to a record."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sgd_dynamics.callbacks import Callback, Context
from sgd_dynamics.callbacks.values import report_failure, split_values
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.run import Record, Run
from sgd_dynamics.run.history import ERROR
from sgd_dynamics.stability import read_update
from sgd_dynamics.tracker.caveats import caveats


@dataclass(frozen=True)
class Moment:
    """Where training stands at a measurement.

    `groups` are the optimizer's options at its latest step, if a scheduler may have changed the
    live ones since. The steps descend `rate_factor` times the objective.
    """

    step: int
    model: nn.Module
    optimizer: Optimizer
    groups: Sequence[Mapping[str, Any]] | None = None
    weights_before: Mapping[Tensor, Tensor] | None = None
    rate_factor: float = 1.0

    @property
    def lr(self) -> float:
        return float((self.groups or self.optimizer.param_groups)[0].get("lr") or 0)


@dataclass
class Measurement:
    """Collects a record, its figures and caveats. Unless `strict`, failures are recorded."""

    record: Record
    strict: bool
    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def take(self, context: Context, callbacks: Sequence[Callback]) -> None:
        norm = context.gradient.norm()  # First, since it keeps the graphs that the loss reads.
        self._add({"probe/loss": context.loss, "probe/gradient_norm": norm})
        if not math.isfinite(context.loss):
            return
        for callback in callbacks:
            if announce := getattr(callback, "announce", None):
                announce(context)
        for callback in callbacks:
            with self.guarded(getattr(callback, "__name__", type(callback).__name__)):
                self._add(callback(context))

    @contextmanager
    def guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.strict:
                error.add_note(f"Raised in the tracker's first measurement, by: {name}.")
                raise
            self.record[ERROR + name] = report_failure(name, error)

    def _add(self, values: Mapping[str, Any] | None) -> None:
        fields, figures = split_values(values)
        self.record.update(fields)
        self.figures.update(figures)


def measure(
    objective_on: Callable[..., Objective],
    callbacks: Sequence[Callback],
    run: Run,
    moment: Moment,
    state: dict[str, Any],
) -> Measurement:
    """The record of `run` at this moment. Only in a run's first does a failure raise.

    `objective_on()` is the objective on the measured examples, and `objective_on(limit)` on up to
    `limit` that contain them. `state` is the callbacks' memory. The run's setting learns the kind
    of update; adding the record to the run is left to the caller.
    """
    earlier = [record for record in run.records if record["step"] < moment.step]
    place = {"step": moment.step, "epoch": moment.step / run.setting.steps_per_epoch}
    record: Record = {**place, "lr": moment.lr}
    measurement = Measurement(record, strict=not earlier)
    with untouched(next(moment.model.parameters()).device), measurement.guarded("measurement"):
        objective = objective_on()
        parameters = list(objective.parameters.values())
        update = read_update(moment.optimizer, parameters, objective.theta, moment.groups)
        update = update and update.on_loss_times(moment.rate_factor, objective.theta)
        run.setting = replace(run.setting, update=update.kind if update else "unknown")
        context = Context(
            **record,
            setting=run.setting,
            model=moment.model,
            optimizer=moment.optimizer,
            objective=objective,
            update=update,
            records=earlier,
            state=state,
            draws=run.path is not None,
            weights_before=moment.weights_before,
            objective_on=objective_on,
        )
        measurement.take(context, callbacks)
        measurement.notes += caveats(context)
    return measurement
