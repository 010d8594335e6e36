"""What happens around each optimizer step: the check, the watch, the probe and the measurements."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from sgd_dynamics.callbacks import Callback
from sgd_dynamics.callbacks.context import START
from sgd_dynamics.samplers import RandomReshuffle, SingleShuffle
from sgd_dynamics.tracker.flips import Flips
from sgd_dynamics.tracker.grid import Every
from sgd_dynamics.tracker.journal import Journal
from sgd_dynamics.tracker.loop_check import Mismatch, words
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.measurement import drop_criteria
from sgd_dynamics.tracker.measurer import ADJUSTED, Measurer
from sgd_dynamics.tracker.places import buffers_set
from sgd_dynamics.tracker.probing import Probing
from sgd_dynamics.tracker.recorder import MARKED, Recorder
from sgd_dynamics.tracker.rule_check import RuleCheck
from sgd_dynamics.tracker.schedule import Schedule
from sgd_dynamics.tracker.steps import StepHooks

UNEVEN_STEPS = 16
FOLLOWED = (
    "Later records follow that, but the order, epochs, n, b and k are still taken as at the start."
)
# A spike may be found so many steps after it began, and a check then takes a few more.
SPIKE_DELAY = 32


class Follower(Measurer):
    """Counts the steps, and decides at each what to do. `on_refusal` runs before a `Mismatch`."""

    def __init__(
        self,
        loss: LoopLoss,
        journal: Journal,
        callbacks: Sequence[Callback],
        *,
        every: Every,
        accuracy: float,
        seed: int,
        check_loop: bool,
        on_refusal: Callable[[], None],
    ) -> None:
        recorder = Recorder(loss, journal, callbacks, accuracy, seed)
        schedule = Schedule(every, journal.run.setting, loss.model, accuracy)
        super().__init__(loss, journal, recorder, schedule, check_loop)
        self._flips = Flips(loss) if check_loop else None
        self._on_refusal, self._probing = on_refusal, Probing(loss, callbacks)
        self._rule_check = RuleCheck(loss.optimizers, check_loop)
        self.hooks = StepHooks(loss.model, loss.optimizers, self._before, self._ready, self._after)

    def detach(self) -> None:
        self.hooks.remove()
        self.check.remove()
        self._receipts.stop(for_good=True)
        self.watcher.sensor.remove()
        self._weights_before = None

    def finish(self) -> None:
        """Call it after the last measurement. No step will show whether an odd one was a change."""
        if self.check.suspicious and self._journal.distrust_after(self.check.agreed_at):
            self._recorder.warn(f"The last step took more examples than those before it. {MARKED}")
        self.check.conclude(self.step)
        self._mark_doubted()
        self.run.note(*self.check.caveats())
        self.watcher.finish(self.run)

    def state_dict(self) -> dict[str, Any]:
        memory = self._recorder.state
        if self._sharded:  # One rank's state must serve all, and its vectors are only its own part.
            memory = {key: item for key, item in memory.items() if not str(key).startswith(START)}
        return {
            "step": self.step,
            "callbacks": memory,
            "latest_step": self.hooks.state_dict(),
            "watch": self.watcher.state_dict(),
            "check": self.check.state_dict(),
            "measured_weights": self._last_step.measured,
            **self._schedule.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self._recorder.state = state["step"], state["callbacks"]
        self.hooks.load_state_dict(state["latest_step"])
        self._last_step.measured = state.get("measured_weights")
        if "watch" in state:
            self.watcher.load_state_dict(state["watch"])
        self._schedule.load_state_dict(state)
        if self.step and self.run.records:  # Its loop was checked when it began.
            self.check.resume(state.get("check"))
            self._schedule.fit(self.run.setting)
            self._schedule.plan(self.step)
            measured = self.step + 1 >= self._schedule.next_step
            self.check.expect(self.step + 1, measured, self.watcher.spiked)

    # One step

    def _before(self, has_closure: bool) -> None:
        if not self._started:
            self._schedule.fit(self.run.setting)
            self._schedule.plan(self.step)
        self._measure_if_adjusted()
        if self._check_loop and self._last_step.is_stretched():
            self._distrust_limit()
        self._last_step.note()
        step = self.step + 1
        if self.watcher.spiked:
            self.watcher.spiked = False
            self._schedule.answer_spike(step, len(self.run.records))
        # A closure may be called at other weights, and so may the first step's check move the grid.
        first = not self._started and (has_closure or not self.check.settled)
        if first or step >= self._schedule.next_step or self._probing.needs_weights_before(step):
            trained = {*self._loss.trained, *self._loss.model.parameters()}
            self._weights_before = {p: p.detach().clone() for p in trained if p.requires_grad}

    def _ready(self, optimizer: Optimizer, first: bool) -> None:
        self.watcher.sensor.read(optimizer)
        self._rule_check.predict(optimizer, self.step + 1 >= self._schedule.next_step)
        if not first:
            self.check.see_later_optimizer(self.step + 1, optimizer)
            return
        self._receipts.see(self.watcher.sensor.peek)
        self.check.count(self.step + 1)
        if not self._started:
            self._begin(optimizer)
        elif not self.check.settled:
            self._settle(optimizer)
        else:
            self._check_again(optimizer)
        self.check.pair(self.step + 1, self.watcher.present_loss, self._recorder.refresh)
        self.watcher.see_gradient(optimizer, self.check.verbatim)

    def _after(self) -> None:
        self.step, self._started = self.step + 1, True
        self._left.note(self.step >= self._schedule.next_step, self._flips)
        if self._flips and self._flips.found:
            self.check.see_switch()
        self._last_step.note()
        if self._rule_check.compare():
            self._journal.amend_after(-1, drop_criteria)
        k, values, moment = self.run.setting.steps_per_epoch, {}, None
        probing = self._probing.due(self.step, k, self.watcher.has_loss)
        if probing or self.step >= self._schedule.next_step:
            moment = replace(self._moment(), weights_before=self._weights_before)
        if moment and probing:
            with self._recorder.timed():
                modes = self.hooks.present_modes()
                values = self._probing.values(self.run, moment, modes, self._recorder.state)
        self._weights_before, rows = None, len(self.run.watched)
        self.batches.clear()
        self.check.end_step(self.step)
        self._mark_doubted()
        self.watcher.add(self.run, self.step, (self.hooks.groups or [{}])[0].get("lr"), values)
        if self.hooks.uneven == UNEVEN_STEPS:
            self.run.doubt("Not every optimizer takes every step, but the criteria assume so.")
        due = self.step >= self._schedule.next_step
        if self.check.agreed_at == self.step and (due or not self._receipts.believed):
            self._receipts.test(self.hooks.present_modes())
        if due:
            self._schedule.plan(self.step)
            final = not (self.check.may_reach_back or ADJUSTED in self.run.notes)
            self.measure(moment, final=final)
            self._last_step.note_measured()
            self._schedule.follow_up(self.run)
        elif len(self.run.watched) > rows:
            self._journal.write_if_due()
        self._recorder.refreshed = False
        if self.check.settled and self.check.is_repeatable:
            self._receipts.expect(self.step + 1)
        self.check.expect(
            self.step + 1, self.step + 1 >= self._schedule.next_step, self.watcher.spiked
        )

    def _begin(self, optimizer: Optimizer) -> None:
        notes = None
        if not self.run.records:
            self._recorder.refresh()
        if self.check.settled:  # The run is resumed, or not checked.
            self._check_again(optimizer)
        elif self._at_rest():
            notes = self._checked(self.check.begin, optimizer)
        else:
            self.check.remove()
        if self._take_over(notes or []) or self.step == 0 or not self.run.records:
            with buffers_set(self._loss.model, self.check.first_buffers):
                self.measure(self._moment(), final=not self.check.may_reach_back)
            self._schedule.fit(self.run.setting, self._loss.measured)
            if not self.check.settled:
                self._checked(self._require_finite, optimizer)
        else:
            self._journal.write()
        self._started, self.check.first_buffers = True, {}

    def _require_finite(self, _: Optimizer) -> None:
        ours = self.run.records[-1].get("probe/loss", 0)
        if not math.isfinite(ours) and math.isfinite(self.watcher.sensor.peek().loss):
            raise Mismatch(words.NOT_FINITE)

    def _settle(self, optimizer: Optimizer) -> None:
        notes = self._checked(self.check.settle, optimizer)
        if notes is not None and self._take_over(notes):
            self.run.note("The first step had another number of batches, so its records are gone.")
            self.measure(self._moment(), final=False)
        if self.check.settled:
            self._recorder.look_for_untracked_weights()
        if not self.check.may_reach_back:
            self._journal.send()

    def _check_again(self, optimizer: Optimizer) -> None:
        if not self.check.wants_step(self.step + 1):
            return
        self.watcher.receive(self.run)
        with self._recorder.timed():
            change = self.check.repeat(self.step + 1, optimizer, self._recorder.refresh)
        if change:
            agreed_at, self.check.agreed_at = self.check.agreed_at, self.step
            self.watcher.start_anew(self.run, max(agreed_at, self.step - SPIKE_DELAY))
            if self._journal.distrust_after(agreed_at) and not self.check.doubt:
                self._recorder.warn(
                    f"{change} The records just before it are marked by loop/differs."
                )
            if not self.check.doubt:
                self.run.note(f"{change} {FOLLOWED}")
        if self.check.keeps_its_order and self.run.setting.scheme == RandomReshuffle.name:
            self.run.setting = replace(self.run.setting, scheme=SingleShuffle.name)
            self.run.note(words.ONE_ORDER)
        self._mark_doubted()
        if not self.check.may_reach_back:
            self._journal.send()

    def _mark_doubted(self) -> None:
        """A doubt may reach back over records that are made already."""
        if self.watcher.emptied:
            self.check.doubt_all(words.SKIPS)
        since, self.check.doubted_since = self.check.doubted_since, None
        if since is not None and self._journal.distrust_after(since):
            self._recorder.warn(f"{self.check.doubt} {MARKED}")

    def _checked(
        self, check: Callable[[Optimizer], list[str] | None], optimizer: Optimizer
    ) -> list[str] | None:
        try:
            with self._recorder.timed():
                return check(optimizer)
        except Mismatch as mismatch:
            self._journal.retract()
            self.run.doubts.insert(0, str(mismatch))  # The loop may catch it, and skip the step.
            self._on_refusal()
            raise

    def _take_over(self, notes: list[str]) -> bool:
        """Follow the check's changes to the loss, and return whether there were any."""
        changed = self._loss.has_changed()
        if changed:
            self._journal.retract()
            self._recorder.state.clear()
            self.watcher.mixing.sketches = []
            self.run.setting = self._loss.setting()
            self._schedule.fit(self.run.setting)
            self._schedule.plan(self.step, self.step + 1 + (not self._weights_before))
        self.run.notes[:] = [note for note in self.run.notes if self.check.upholds(note)]
        self.run.note(*notes)
        return changed
