"""One measurement: from an objective, through the callbacks, to a record."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sgd_dynamics.callbacks import Callback, Context
from sgd_dynamics.callbacks.step_probe import OWN_BATCHES
from sgd_dynamics.callbacks.values import report_failure, split_values
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.objective.collectives import agreement
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.progress import progress_bar
from sgd_dynamics.run import Record, Run
from sgd_dynamics.run.history import ERROR
from sgd_dynamics.seeds import derive_seed
from sgd_dynamics.stability import Update, read_update
from sgd_dynamics.tracker.caveats import ON_A_KINK, caveats, doubts, sits_on_a_kink
from sgd_dynamics.tracker.watch.rows import lone_loss

_FIRST = "Raised in the tracker's first measurement"


@dataclass(frozen=True)
class Moment:
    """Where training stands at a measurement.

    `groups` are the optimizers' options at the latest step, if a scheduler may have changed the
    live ones since, and `batches` are that step's own, if they are known. The steps descend
    `rate_factor` times the objective, and clipping has lately shortened its gradient by `clip`.
    It is `negated` for optimizers that maximize. `sizes` are the fields of the run's setting that
    are others now.
    """

    step: int
    model: nn.Module
    optimizers: Sequence[Optimizer] = ()
    groups: Sequence[Mapping[str, Any]] | None = None
    weights_before: Mapping[Tensor, Tensor] | None = None
    batches: Sequence[Batch] = ()
    rate_factor: float = 1.0
    negated: bool = False
    clip: float = 1.0
    sizes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def lr(self) -> float:
        groups = self.groups or [g for one in self.optimizers for g in one.param_groups]
        return float(groups[0].get("lr") or 0) if groups else math.nan

    def update(self, objective: Objective) -> Update | None:
        if not self.optimizers:
            return None
        parameters, theta = list(objective.parameters.values()), objective.theta
        groups = self.groups or [g for one in self.optimizers for g in one.param_groups]
        if self.negated:
            groups = [{**group, "maximize": False} for group in groups]
        update = read_update(self.optimizers, parameters, theta, groups, objective.shards)
        update = update and update.on_loss_times(self.rate_factor, theta)
        return update.clipped(self.clip) if update and self.clip < 1 else update


@dataclass
class Measurement:
    """A record with its figures, its caveats and the `gradient` of each named weight."""

    record: Record
    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    gradient: dict[str, Tensor] = field(default_factory=dict)
    examples: float = math.inf  # of a uniform sample whose gradient is as noisy
    failed: bool = False


def distrust(record: Record) -> None:
    """Mark a record of another function than the steps descend, so that no event follows."""
    _mark_unconverged(record)
    record["loop/differs"] = 1.0


def _mark_unconverged(record: Record) -> None:
    record |= {key: 0.0 for key in record if key.endswith("converged")}


def distrust_criteria(record: Record) -> None:
    if "stability/converged" in record:
        record["stability/converged"] = 0.0


def drop_criteria(record: Record) -> None:
    """Remove what rests on the optimizer's threshold."""
    for key in [key for key in record if key.startswith(("stability/", "prop8/"))]:
        del record[key]


def measure(
    objective_on: Callable[..., Objective],
    callbacks: Sequence[Callback],
    run: Run,
    moment: Moment,
    state: dict[str, Any],
    *,
    accuracy: float | None = None,
    seed: int = 0,
    together: bool = False,
) -> Measurement:
    """The record of `run` at this moment. Only in a run's first does a failure raise.

    `objective_on()` is the objective on the measured examples, and `objective_on(limit)` on up to
    `limit` that contain them. `state` is the callbacks' memory. Ranks that work `together` record
    the same failures. The run's setting learns the kind of update; adding the record to the run is
    left to the caller.
    """
    earlier = run.records[: bisect_left(run.records, moment.step, key=itemgetter("step"))]
    place = {"step": moment.step, "epoch": moment.step / run.setting.steps_per_epoch}
    place["lr"], device = moment.lr, next(moment.model.parameters()).device
    work = _Work(Measurement(dict(place)), not earlier, device if together else None)
    title, shown = f"Measuring step {moment.step:,}", not (together and dist.get_rank())

    def redrawn(*limit: int) -> Objective:
        """Each step has noise of its own, so that one draw's error does not look like a trend."""
        return objective_on(*limit).redrawn(derive_seed(seed, moment.step))

    def new_context() -> Context:
        objective = redrawn()
        update = moment.update(objective)
        kind, formula = (update.kind, update.formula) if update else ("unknown", "")
        if moment.optimizers:
            run.setting = replace(run.setting, update=kind, formula=formula)
        context = Context(
            **place,  # type: ignore[arg-type]
            setting=replace(run.setting, **moment.sizes),
            model=moment.model,
            optimizer=moment.optimizers[0] if moment.optimizers else None,  # type: ignore[arg-type]
            objective=objective,
            update=update,
            records=earlier,
            state=state,
            draws=run.path is not None,
            weights_before=moment.weights_before,
            objective_on=redrawn,
            accuracy=accuracy,
            seed=seed,
            advance=advance,
            lone_loss=lone_loss(run.watched, moment.step - run.setting.steps_per_epoch),
        )
        context.shared(OWN_BATCHES, lambda: moment.batches)
        for callback in callbacks:
            if announce := getattr(callback, "announce", None):
                announce(context)
        return context

    with (
        untouched(device),
        progress_bar(title, len(callbacks), shown, delay=2.0) as advance,
        work.guarded("measurement"),
    ):
        work.take(new_context, callbacks, moment.optimizers, advance)
    return work.measurement


@dataclass
class _Work:
    """Unless `strict`, a failure becomes part of the record. Ranks agree on the `shared` device."""

    measurement: Measurement
    strict: bool
    shared: torch.device | None

    def take(
        self,
        new_context: Callable[[], Context],
        callbacks: Sequence[Callback],
        optimizers: Sequence[Optimizer],
        advance: Callable[[], None],
    ) -> None:
        result = self.measurement
        with self._agreed():
            context = new_context()
            basics = split_values(context.basics())[0]
        result.record |= basics
        if not math.isfinite(basics["probe/loss"]):
            return
        with self._agreed():
            # Beside a large batch's gradient, that of the first samples would be too noisy.
            source = context.uniform if context.setting.batch_size > 256 else context
            gradient, result.examples = source.estimator.gradient()
        result.gradient = {name: gradient[part] for name, part in context.objective.slices.items()}
        for callback in callbacks:
            memory = dict(context.state)
            if not self._call(callback, context) and self.shared:
                # Some ranks got further than others, and would now skip work that those need.
                context.state.clear()
                context.state.update(memory)
                with self._agreed():
                    context = new_context()
            advance()
        with self._agreed():
            found = list(caveats(context, optimizers)), list(doubts(context, result.record))
            hidden = self.strict and sits_on_a_kink(context.objective)
        result.notes, result.doubts = found
        if hidden:
            result.doubts.append(ON_A_KINK)
            _mark_unconverged(result.record)
        if context.objective.by_differences:
            result.record["hessian/by_differences"] = 1.0
        if context.sampled:
            result.record["probe/examples"] = float(context.estimator.examples)

    @contextmanager
    def guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.strict:
                if not any(note.startswith(_FIRST) for note in getattr(error, "__notes__", ())):
                    error.add_note(f"{_FIRST}, by: {name}.")
                raise
            self.measurement.record[ERROR + name] = report_failure(name, error)
            self.measurement.failed = True

    def _call(self, callback: Callback, context: Context) -> bool:
        with self.guarded(getattr(callback, "__name__", type(callback).__name__)):
            with self._agreed():
                fields, figures = split_values(callback(context))
            self.measurement.record.update(fields)
            self.measurement.figures.update(figures)
            return True
        return False

    def _agreed(self) -> AbstractContextManager[None]:
        return agreement(self.shared) if self.shared else nullcontext()
