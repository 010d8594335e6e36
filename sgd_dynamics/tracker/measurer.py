"""Measures training where it stands, and again if the loop then adjusts the weights."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.run import Record, Run
from sgd_dynamics.run.history import SCOPE
from sgd_dynamics.stability.events import AFTER_SPIKE
from sgd_dynamics.tracker import division
from sgd_dynamics.tracker.journal import Journal
from sgd_dynamics.tracker.last_step import LastStep
from sgd_dynamics.tracker.left_state import LeftState
from sgd_dynamics.tracker.loop_check import LoopCheck, words
from sgd_dynamics.tracker.loop_check.memory import Memory
from sgd_dynamics.tracker.loop_check.receipts import Receipts
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.measurement import Moment, distrust, distrust_criteria
from sgd_dynamics.tracker.recorder import MARKED, Recorder
from sgd_dynamics.tracker.schedule import Schedule
from sgd_dynamics.tracker.sharded import ShardedCheck, ShardedLoss
from sgd_dynamics.tracker.steps import StepHooks
from sgd_dynamics.tracker.watch import Watcher

MOVED = (
    "The weights or the data changed after the last step, as when a checkpoint is restored, an "
    "adapter is merged, a target network or the labels are renewed, or another optimizer takes "
    "over. Do that after the tracker has closed."
)
ADJUSTED = (
    f"{SCOPE}the weights after the loop has adjusted them, as a projection does. The stability "
    "limit leaves that adjustment out."
)
REPLACED = (
    f"{SCOPE}the weights as the optimizer's steps left them. After a measured step the loop moved "
    "them far, as by a reset, a rare projection or a checkpoint, and that record is from before it."
)
OUTLIERS = (
    "At step {step:,} a larger sample held a few examples with far larger values than the rest. "
    "Earlier records lack them, and are marked by loop/differs. examples=None measures all."
)
UNDONE_SHARE = 0.5
UNDONE = (
    "After its steps the loop lengthens, shortens or undoes them, so the optimizer's stability "
    "limit does not hold, and no event rests on it."
)


class Measurer:
    """`batches` are the present step's own, if the loop has handed them over."""

    hooks: StepHooks  # Whoever follows the steps sets them.

    def __init__(
        self,
        loss: LoopLoss,
        journal: Journal,
        recorder: Recorder,
        schedule: Schedule,
        check_loop: bool,
    ) -> None:
        self.step, self._started = 0, False
        self.batches: deque[Any] = deque(maxlen=256)
        self._loss, self._journal, self._check_loop = loss, journal, check_loop
        self._recorder, self._schedule = recorder, schedule
        self._sharded = isinstance(loss, ShardedLoss)
        self._last_step = LastStep(() if self._sharded else loss.trained)
        self._left = LeftState(loss, enabled=not self._sharded)
        self._weights_before: dict[Tensor, Tensor] | None = None
        self.check = (ShardedCheck if self._sharded else LoopCheck)(loss, check_loop)
        self._memory = Memory(loss, check_loop and not self._sharded)
        self._receipts = Receipts(loss, check_loop and not self._sharded)
        self.watcher = Watcher(loss)

    @property
    def run(self) -> Run:
        return self._journal.run

    def measure_at_the_end(self) -> None:
        self._left.within(self._measure_last_step)

    def _measure_last_step(self, intact: bool) -> None:
        if self.run.records and self.run.records[-1]["step"] == self.step:
            self._measure_if_adjusted()
            return
        if self._on_any_rank(self._last_step.has_jumped() or not intact):
            self.check.doubt = self.check.doubt or MOVED
        self.measure()

    def measure(
        self, moment: Moment | None = None, final: bool = True, criteria: bool = True
    ) -> Record:
        """Measure now. A `moment` is given from inside a step."""
        self._journal.claim()
        self.watcher.catch_up(self.run)
        parts = self._loss, self.check, self.watcher, self._journal
        if self._check_loop and (warning := division.follow(*parts, self.step)):
            self._recorder.warn(warning)
        with self._recorder.timed():
            self._recorder.refresh()
            carried = words.REMEMBERS if self._on_any_rank(self._memory.matters()) else None
        now = replace(moment or self._moment(), clip=self.watcher.clip)
        measure = partial(
            self._recorder.measure,
            partial(self._objective, self.hooks.present_modes()),
            now if criteria else replace(now, optimizers=(), groups=None),
            self.check.doubt or carried,
        )
        measurement, surprise = measure(), self._loss.data.surprise
        if surprise.is_new:  # It began on examples that lack the outliers.
            measurement, surprise.is_new = measure(), False
            if self._journal.distrust_after(-1):
                self._recorder.warn(OUTLIERS.format(step=self.step))
        if objection := self._objection(measurement.record, in_a_step=bool(moment)):
            self._recorder.warn(f"{objection} {MARKED}")
            distrust(measurement.record)
        if moment:
            self.watcher.mixing.measured(
                measurement.gradient, measurement.examples, measurement.record, self.run.setting
            )
        if moment and self.step == self._schedule.spike_step:
            measurement.record[AFTER_SPIKE] = 1.0
        self.run.note(*self.check.caveats())
        if UNDONE in self.run.doubts:
            distrust_criteria(measurement.record)
        self._journal.add(measurement, final)
        self.check.compare_levels(self.run)
        self.check.spoil_count()
        return measurement.record

    def _objection(self, record: Record, in_a_step: bool) -> str | None:
        """What a recent step has against a record. If `loss_fn` has lately changed, nothing."""
        modes, receipts = self.hooks.present_modes(), self._receipts
        usable = self.check.is_repeatable and self._loss.redefinition.steady
        if not in_a_step and self._on_any_rank(
            usable and receipts.differs(self.check.agreed_at, modes)
        ):
            return words.LATELY
        return words.LEFT_OFF if usable and receipts.is_easier(self.run, record, modes) else None

    def _measure_if_adjusted(self) -> None:
        """A projection comes after the optimizer's step, and so after its measurement."""
        if self._last_step.measured is None:
            return
        adjusted = self._on_any_rank(self._last_step.was_adjusted())
        if adjusted and self._on_any_rank(self._last_step.has_moved()):
            self.run.note(REPLACED)
        elif adjusted:
            self.run.note(ADJUSTED)
            probed = self.run.records[-1:]
            self.measure(self._moment(), final=False)
            kept = {k: v for old in probed for k, v in old.items() if k.startswith("update/")}
            self._journal.amend_after(self.step - 1, lambda record: record.update(kept))
            if self._on_any_rank(self._last_step.has_moved(UNDONE_SHARE)):
                self._distrust_limit()
        if not self.check.may_reach_back:
            self._journal.send()

    def _distrust_limit(self) -> None:
        if UNDONE not in self.run.doubts:
            self._recorder.warn(UNDONE)
            self._journal.amend_after(-1, distrust_criteria)

    def _on_any_rank(self, found: bool) -> bool:
        return any(self._loss.from_all(found))

    def _at_rest(self) -> bool:
        """Whether the weights are as the step found them. SAM moves them before its closure."""
        return all(torch.equal(*pair) for pair in (self._weights_before or {}).items())

    def _objective(self, modes: tuple[bool, ...] | None, limit: int | None = None) -> Objective:
        objective = self._loss.objective(modes, limit)
        if self._started or not self._weights_before or self._at_rest():
            return objective
        before = [self._weights_before[p].reshape(-1) for p in objective.parameters.values()]
        return objective.at(torch.cat(before))

    def _moment(self) -> Moment:
        loss, own = self._loss, [Batch(data, 1, False) for data in self.batches]
        steps = loss.optimizers, self.hooks.groups, None, own, loss.rate_factor, loss.sign < 0
        return Moment(self.step, loss.model, *steps)
