"""The loss that a training step descends: what we were told, and what the loop shows."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sgd_dynamics.objective import Objective, plain_module, untouched
from sgd_dynamics.objective.collectives import agreement, gather
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.outliers import Surprise
from sgd_dynamics.objective.forward_only import ForwardLoss
from sgd_dynamics.objective.model.parameters import Selection
from sgd_dynamics.samplers import RandomReshuffle, SingleShuffle, WithReplacement
from sgd_dynamics.stability import Setting
from sgd_dynamics.tracker import axes
from sgd_dynamics.tracker.data import TrainingData
from sgd_dynamics.tracker.redefinition import Redefinition
from sgd_dynamics.tracker.subject import Subject

_SHUFFLED = (RandomReshuffle.name, SingleShuffle.name, WithReplacement.name)


@dataclass(frozen=True)
class Habits:
    """What the loop's first steps showed. None leaves a value as we were told it.

    A step takes `passes` backward passes, and descends `factor` times the loss of a batch. Of
    that, `later` is applied after backward. If `uniform`, nothing else but clipping is.
    It trains on so many `rows` of the tensors.
    """

    passes: int | None = None
    accumulate: int | None = None
    batch_size: int | None = None
    factor: float | None = None
    later: float = 1.0
    uniform: bool = True
    rows: int | None = None


def factor_note(factor: float) -> str:
    return f"A step descends {factor:.4g} times the loss, and that is what was measured."


class LoopLoss:
    """Builds the objective that the optimizers see. `options` go to `Objective`.

    `read(**changes)` reads the data. The objective is `factor` times the mean loss of a batch, and
    the steps descend `rate_factor` times the objective. `told_batch_size` says that no loader
    vouches for the batch size. `moved` says that the data or the habits are no longer the first.
    Examples run along a batch's `axis`.
    If the optimizers maximize, `sign` is −1, and the `descended` loss is minus the `given` one.
    """

    def __init__(
        self,
        given: Subject,
        optimizers: Sequence[Optimizer],
        read: Callable[..., TrainingData],
        options: Mapping[str, Any],
        *,
        ranks: int,
        averages_batches: bool,
        told_batch_size: bool,
    ) -> None:
        self.model, self.optimizers = given.program.model, optimizers
        self.options, self.ranks, self.together = dict(options), ranks, options["distributed"]
        ascending = {bool(g.get("maximize")) for one in optimizers for g in one.param_groups}
        self.sign = -1 if ascending == {True} else 1
        self.given, self.descended = given, given.negated() if self.sign < 0 else given
        self.data, self.told_batch_size = read(), told_batch_size
        self.axis = "first"
        if self.data.is_counted_by_rows:
            batch = self.data.examples.groups()[0]
            self.axis = axes.of_examples(given.snapshot, batch, self.data.cuts_tensors)
        if self.axis == "second":
            read = partial(read, time_first=True)
            self.data, self.told_batch_size = read(), False
        self.habits, self.told_factor, self.rate_factor = Habits(), 1.0, 1.0
        self._read, self._averages = read, averages_batches or self.data.loader_accumulates
        self.described: dict[str, Any] = {}  # Fields of the setting that the data cannot tell.
        self.sources: tuple[Any, ...] = ()  # the objects that the data is read through
        self.keeps_workers = False
        self.measured = 0  # examples at the latest measurement, with each draw of one counted
        self.batch_sampler: Any = None  # of the loader that was passed, if it is one
        self._changed = self.moved = False
        self._first_habits = self.habits
        self._differentiates: bool | None = None
        self._like: Objective | None = None
        self.redefinition = Redefinition()
        self._is_sum: bool | None = None
        self._setting: tuple[TrainingData, dict[str, Any], Setting] | None = None
        self._groups: tuple[object, list[Batch]] = None, []

    @property
    def weights(self) -> list[Tensor]:
        """All that the optimizers hold, or without one the model's."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [p for group in groups for p in group["params"]] or list(self.model.parameters())

    @property
    def trained(self) -> list[Tensor]:
        ready = (p for p in self.weights if p.requires_grad and not nn.parameter.is_lazy(p))
        return list(dict.fromkeys(ready)) if self.optimizers else []

    @property
    def passes(self) -> int:
        return self.habits.passes or self.data.accumulate

    @property
    def batches(self) -> int | float:
        """The most batches that one step on one rank can take."""
        examples = self.data.examples
        count = examples.population / ((examples.batch_size or 1) * self.ranks)
        return math.inf if self.setting().replacement else math.ceil(count)

    @property
    def groups(self) -> list[Batch]:
        """The measured examples in batches like the loop's."""
        if self._groups[0] is not self.data.examples:
            self._groups = self.data.examples, self.data.examples.groups()
        return self._groups[1]

    @property
    def shuffled(self) -> bool:
        return self.setting().scheme in _SHUFFLED

    @property
    def draws_fairly(self) -> bool:
        """Whether a stretch of steps should have the data's loss, unlike one in sorted data."""
        even = self.setting().uniform or self.setting().replacement
        return self.ranks == 1 and (self.shuffled or (even and not self.data.is_sorted))

    @property
    def is_told(self) -> bool:
        return self.told_factor != 1 or self.rate_factor != 1

    @property
    def is_sum(self) -> bool:
        if self._is_sum is None:
            objective = self._objective(None, None, distributed=False)
            with untouched(objective.device):
                self._is_sum = objective.chunks.is_sum
        return self._is_sum

    @cached_property
    def is_divisible(self) -> bool:
        """Whether a batch's pieces together have the loss of the whole."""
        return self.descended.is_independent(self.data.examples)

    @property
    def factor(self) -> float:
        return (self.habits.factor or self.expected(self.data.accumulate)) / self.rate_factor

    def expected(self, accumulate: int) -> float:
        """The step's factor if the loop is as we were told: a sum is added up, a mean divided."""
        added = min(accumulate, self.batches)
        if added > 1 and (self._averages or not self.is_sum):
            added = 1
        return self.told_factor * self.rate_factor * added

    def setting(self) -> Setting:
        """It is kept, since the checks ask for it many times in a step."""
        if self._setting is None or self._setting[:2] != (self.data, self.described):
            names = " + ".join(type(optimizer).__name__ for optimizer in self.optimizers)
            setting = replace(self.data.setting(names or "no optimizer"), **self.described)
            self._setting = self.data, dict(self.described), setting
        return self._setting[2]

    def from_all(self, value: Any) -> list[Any]:
        """This plain value on each of the ranks that measure together, which must all ask."""
        return gather(value) if self.together else [value]

    def has_changed(self) -> bool:
        """Whether `adopt` has changed the measured function since the last time this was asked."""
        changed, self._changed = self._changed, False
        return changed

    def adopt(self, habits: Habits) -> None:
        """Take these as the loop's habits from its start."""
        data, factor = self.data, self.habits.factor
        self._take(habits)
        self._changed |= self.data is not data or habits.factor != factor
        self._first_habits = habits

    def follow(self, habits: Habits) -> None:
        """Take these as its habits from now on."""
        factor, size = self.factor, self.groups[0].size
        self._take(habits)
        self.moved, growth = True, self.groups[0].size / size
        self.redefinition.scale *= self.factor / factor
        self.redefinition.scale *= growth if growth != 1 and self.is_sum else 1

    def refresh(self) -> bool:
        """Read the data again if it has changed, and say so. All ranks call it together."""
        device = next(self.model.parameters()).device
        with agreement(device) if self.together else nullcontext():
            current = self.data.is_current()
        if all(self.from_all(current)):
            return False
        with agreement(device) if self.together else nullcontext():
            data = self._read_again(self.habits)
        if data.is_rest_of(self.data):
            return False
        if data.examples.batch_size != self.data.examples.batch_size:
            self._like = None
        self.data, self.moved = data, True
        return True

    def sizes(self) -> dict[str, Any]:
        """The fields in which the setting of a measurement now may differ from the run's."""
        names = "n", "batch_size", "steps_per_epoch", "examples", "replacement", "fresh"
        now = asdict(self.setting()) if self.moved else {}
        return {name: now[name] for name in names if name in now}

    def _take(self, habits: Habits) -> None:
        if (habits.batch_size, habits.rows) != (self.habits.batch_size, self.habits.rows):
            self.data, self._like = self._read_again(habits), None
        if habits.accumulate and habits.accumulate != self.data.accumulate:
            self.data = self.data.with_accumulation(habits.accumulate)
        self.habits = habits

    def _read_again(self, habits: Habits) -> TrainingData:
        mixed = self.data.mixed
        known: dict[str, Any] = {"steep": None if self.setting().fresh else lambda *_: True}
        if habits.batch_size == self.habits.batch_size:
            known["independent"] = lambda _: mixed
        data = self._read(resized=habits.batch_size, rows=habits.rows, **known)
        return data.with_accumulation(self.data.accumulate)

    def objective(self, modes: tuple[bool, ...] | None, limit: int | None = None) -> Objective:
        """On the measured subset, or on up to `limit` examples that contain it."""
        objective = self._objective(modes, limit)
        examples = self.data.measured(limit, objective.shares_noise)
        if len(examples) != objective.n:
            objective = objective.on(examples)
        if limit is None:
            self.measured = objective.n
            self.redefinition.see(self._like, objective, self.groups[0])
            self._like = objective.rescaled(1)  # This copy holds no graphs.
        return objective if self.factor == 1 else objective.rescaled(self.factor)

    def forget(self) -> None:
        """After a failure, what the ranks remember of the model may differ."""
        self._like = None

    def forward_only(self, modes: tuple[bool, ...] | None) -> ForwardLoss:
        options = {"modes": modes, "dropout": self.options["dropout"], "outside": self.outside}
        snapshot = self.descended.snapshot(selection=self._selection, **options)
        if self._differentiates is None:
            known = self._like or self._objective(modes, None, distributed=False)
            self._differentiates = known.forward_only().differentiates
        return ForwardLoss(snapshot, self.factor, self._differentiates)

    def state_dict(self) -> dict[str, Any]:
        state = {"habits": asdict(self._first_habits), "dropout": self.options["dropout"]}
        return state | {"surprise": asdict(self.data.surprise)}

    def load_state_dict(self, state: Mapping[str, Any], setting: Setting) -> None:
        """A run goes on as it began: one of release 0.1.0 without dropout, on a fixed subset."""
        self.options["dropout"] = state.get("dropout", False)
        if self.setting().fresh and not setting.fresh:
            self._read = partial(self._read, examples=setting.examples)
            self.data = self._read()
        elif setting.fresh:  # At other weights, other examples may be steep.
            self._read = partial(self._read, steep=None)
            self.data = self.data if self.setting().fresh else self._read()
        self.adopt(Habits(**state.get("habits", {})))
        self.data.surprise = Surprise(**state.get("surprise", {}))
        self._changed = False

    @property
    def outside(self) -> list[Tensor]:
        """An optimizer that holds none of the model's weights is another model's."""
        own, weights = set(plain_module(self.model).parameters()), self.weights
        return [] if own.isdisjoint(weights) else [p for p in weights if p not in own]

    @property
    def _selection(self) -> Selection:
        """By default the weights that are trained, which may not be all that ask for a gradient."""
        if self.options["parameters"] is not None:
            return self.options["parameters"]
        own, trained = {p for p in self.model.parameters() if p.requires_grad}, self.trained
        return None if own.isdisjoint(trained) or own.issubset(trained) else trained

    def _objective(
        self, modes: tuple[bool, ...] | None, limit: int | None, **changes: Any
    ) -> Objective:
        options = {**self.options, "parameters": self._selection, **changes}
        return self.descended.objective(
            self.data.measured(limit), modes=modes, outside=self.outside, like=self._like, **options
        )
