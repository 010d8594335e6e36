"""Judges a step after the first ones: the loop is as before, has changed, or is in doubt."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from sgd_dynamics.run import Run
from sgd_dynamics.tracker.loop_check import changes, level, words
from sgd_dynamics.tracker.loop_check.census import Census, Look
from sgd_dynamics.tracker.loop_check.changes import Shape
from sgd_dynamics.tracker.loop_check.drawing import Drawing
from sgd_dynamics.tracker.loop_check.findings import Findings, restored
from sgd_dynamics.tracker.loop_check.first import COUNTED_STEPS, SAME_AS_TOLD, FirstCheck
from sgd_dynamics.tracker.loop_check.loaders import Loaders
from sgd_dynamics.tracker.loop_check.pairing import Pairing
from sgd_dynamics.tracker.loop_check.pattern import IN_A_ROW, Pattern
from sgd_dynamics.tracker.loop_check.resemblance import BURST, Resemblance
from sgd_dynamics.tracker.loop_check.rhythm import Kind, Rhythm
from sgd_dynamics.tracker.loop_check.switches import Switches
from sgd_dynamics.tracker.loop_loss import Habits, LoopLoss

MOST_LOOKS = 3  # An odd step is followed by more looks, to see whether it lasts.
OPENING = 1 + COUNTED_STEPS + IN_A_ROW
ROUNDING = 1e-3  # A gradient that has shrunk to this share of the first may be mostly rounding.
_PLAIN = (
    "doubt",
    "agreed_at",
    "_origin",
    "_checked_at",
    "_agreeing",
    "_turns",
    "_followed",
    "_drifts",
    "_ended",
)
_PARTS = {"_census": Census, "_pattern": Pattern, "_resemblance": Resemblance, "_pairing": Pairing}


class LaterCheck(FirstCheck):
    """Once it has settled, `loss` follows a lasting change, or there is a `doubt`.

    `agreed_at` is the latest step that was seen to be as measured.
    """

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        super().__init__(loss, enabled)
        self.agreed_at = self._checked_at = 0
        self._odd: list[Shape] = []  # of the latest steps, if they were not as measured
        self._agreeing = 0  # Steps in a row that were, since the latest doubt.
        self._resemblance, self._pairing, self._loaders = Resemblance(), Pairing(), Loaders(loss)
        self._ended = ""  # The latest doubt that those have ended.
        self._turns: list[changes.Turn] = []
        self._followed = self._drifts = False  # Whether steps have changed once, and again.
        self._rhythm, self._counted, self._paired = Rhythm(), loss.data, loss.data
        self._kind: Kind | None = None
        self._waiting = False  # Whether this step is watched only in case it is of a rare kind.

    def state_dict(self) -> dict[str, Any]:
        state = {name.lstrip("_"): getattr(self, name) for name in _PLAIN}
        state |= {"first": self._first and asdict(self._first), "odd": list(map(tuple, self._odd))}
        state |= {"switched": self._switches.found, "loaders": self._loaders.state_dict()}
        state |= {name.lstrip("_"): asdict(getattr(self, name)) for name in (*_PARTS, "_rhythm")}
        return state | asdict(self._drawing) | {"habits": asdict(self._loss.habits)}

    def resume(self, state: Mapping[str, Any] | None) -> None:
        """Go on with a run whose first steps are past."""
        if not (state and state["first"] and state["first"]["passes"] and self._witness):
            self.remove()
            return
        self._first, self.settled = restored(Findings, state["first"]), True
        for name in _PLAIN:
            setattr(self, name, state.get(name.lstrip("_"), getattr(self, name)))
        self._odd = [Shape(*shape) for shape in state["odd"]]
        for name, kind in _PARTS.items():
            setattr(self, name, restored(kind, state.get(name.lstrip("_"), {})))
        self._drawing = Drawing.from_state(state)
        self._switches = Switches(self._loss, enabled=False)
        self._switches.found = state.get("switched", False)
        self._loaders.load_state_dict(state.get("loaders", {}))
        self._rhythm = Rhythm.restored(state.get("rhythm", {}))
        if (habits := Habits(**state["habits"])) != self._loss.habits:
            self._loss.follow(habits)
        self._counted = self._paired = self._loss.data
        self._witness.rest()

    @property
    def suspicious(self) -> bool:
        """Whether the latest step was larger than those measured, which may not last."""
        return bool(self._odd) and self._odd[-1].exceeds(Shape.measured(self._loss))

    @property
    def may_reach_back(self) -> bool:
        """Whether the next steps may well show that the latest records are to be marked."""
        opening = self._witness is not None and self._checked_at - self._origin < OPENING
        return opening or self.suspicious

    @property
    def verbatim(self) -> bool:
        """Whether each step that was checked was repeated on the data's own examples."""
        first = self._first
        exact = bool(first and first.unchanged and first.factor)
        return exact and not (self._pattern.inexact or self._pattern.altered)

    @property
    def is_repeatable(self) -> bool:
        """Whether each step that was checked was repeated, at a factor that has come to rest."""
        exact = bool(self._first and self._first.factor) and not self._pattern.inexact
        return exact and not (self.doubt or self._drifts)

    def caveats(self) -> list[str]:
        first, data = self._first or Findings(), self._loss.data
        scarce = (self._census.scarce and not data.examples.augmented) or self._census.diluted
        scarce = scarce and self._counted is data
        unrepeated = self._pattern.unrepeated + 2 * (first.altered and not first.random) > 1
        changed = (scarce or unrepeated or self._resemblance.unlike) and not self.doubt
        notes = [words.AS_PASSED] * changed + [words.ON_AVERAGE] * (
            first.unrepeated and not changed
        )
        if self._pairing.found and not (changed or self.doubt):
            notes.insert(0, words.HIGHER if self._pairing.found > 0 else words.MILDER)
        if self._loaders.reads_other_inputs and not self.doubt:
            notes.insert(0, words.OTHER_SET)
        if (first.dormant or self._pattern.dormant) and not self.doubt:
            notes.insert(0, words.DORMANT)
        if rows := self._loss.habits.rows:
            notes.append(
                words.TAIL.format(rows=rows, step=self._origin + self._drawing.tail.starts[-1])
            )
        return notes

    def compare_levels(self, run: Run) -> None:
        """Call it after a measurement. Only a plain loop's losses are on the scale of ours."""
        loss = self._loss
        plain = self.verbatim and loss.shuffled and loss.passes == loss.ranks == loss.factor == 1
        plain = plain and not (loss.setting().replacement or self._origin or self.doubt)
        if plain and run.comparable and words.OFFSET not in run.notes and level.is_too_low(run):
            self.doubt_all(words.LOWER)
        known = self.doubt or self._resemblance.unlike or self._pairing.found
        alike = loss.options["dropout"] and words.OFFSET not in run.notes
        if self._first and alike and not (known or self.verbatim) and loss.draws_fairly:
            self._forget_other_data()
            self._pairing.consider(run, loss.measured)

    def pair(self, step: int, theirs: Callable[[], float], refresh: Callable[[], bool]) -> None:
        """Call it when a step has its gradient. Data that has moved on explains another loss."""
        self._forget_other_data()
        if self._pairing.differences is not None:
            self._pairing.see(self._loss, step, theirs())
            if self._pairing.found and refresh():
                self._pairing.found = 0.0

    def _forget_other_data(self) -> None:
        if self._paired is not self._loss.data:
            self._paired = self._loss.data
            self._pairing.end()

    def doubt_division(self) -> None:
        """Clipping by the largest entry, or for each optimizer, also leaves lengths that vary."""
        if self._first and not self._first.clips_by_largest and len(self._loss.optimizers) == 1:
            self.doubt_all(words.DIVIDES)

    def follow_division(self, factor: float) -> bool:
        """After backward, the loop multiplies by this as well. Returns whether that is followed."""
        if not self._first:
            return False
        loss, self._first.later = self._loss, self._first.later * factor
        total = loss.factor * loss.rate_factor * factor
        loss.follow(replace(loss.habits, later=loss.habits.later * factor, factor=total))
        return True

    def see_switch(self) -> None:
        """The loop was seen to switch the loss from step to step."""
        self._switches.found = True

    def see_later_optimizer(self, step: int, optimizer: Optimizer) -> None:
        if doubt := self.see_another(optimizer):
            self._raise_doubt(step, doubt, self._checked_at - 1)

    def conclude(self, step: int) -> None:
        """At the run's end, raise what a further check would have settled."""
        census = self._census
        if self._counted is not self._loss.data:  # It was read again, which may explain all.
            return
        if (
            census.overdue
            and census.looks >= MOST_LOOKS
            and not (census.fickle or self._pattern.inexact or self._pattern.unrepeated)
        ):
            self._raise_doubt(step, words.OTHER_DATA, census.found_at)
        elif self._drawing.coverage.partial:
            self._raise_doubt(step, words.PART, self._drawing.coverage.since - 1)
        elif self._switches.found:
            self._raise_doubt(step, words.SWITCHED, None)

    def _judge(self, step: int, optimizer: Optimizer, refresh: Callable[[], bool]) -> str | None:
        assert self._witness and self._first
        examine = partial(self._examine, self._witness, optimizer, ROUNDING * self._first.norm)
        self._turn = step
        findings = examine()
        other_loader = self._first_of_all(self._loaders.changed)
        if (other_loader or not self._is_usual(findings, self._first)) and refresh():
            findings = examine()
        self._witness.rest()
        self._checked_at = step
        if self._counted is not self._loss.data:
            self._take_new_data(step)
            other_loader = None
        self._take_looks(step, findings.looks)
        odd, self._odd, change = self._odd, [], None
        agreed = not self.doubt and self.agreed_at == step - 1
        doubt = self._pattern.see(step, self._first, findings, self._census, agreed)
        examples = self._loss.data.examples
        self._pattern.see_targets(findings, Shape.measured(self._loss).size, examples)
        self._see_resemblance(step, findings, refresh)
        if self._drawing.grouping.shows_in_the_loss(findings.regrouped):
            self.doubt_all(words.GROUPED)
        doubt = self._lasting_doubt() or doubt or self._resemblance.doubt
        if self._kind:
            self._kind.examined, self._kind.doubt = True, doubt
        if self._census.lost and findings.factor and not self._pattern.unrepeated:
            self._raise_doubt(step, words.OTHER_DATA, self._census.found_at)
        elif self._drawing.coverage.partial and not doubt:
            self._raise_doubt(step, words.PART, self._drawing.coverage.since - 1)
        elif doubt:
            self._raise_doubt(step, doubt, self._since(step, doubt))
        elif other_loader:
            since = min(self._loss.from_all(self._loaders.agreed_at))
            self._raise_doubt(step, other_loader, self._origin + since)
        elif findings.examined:
            change = self._compare_shape(step, Shape.seen(findings, self._first, self._loss), odd)
        return change

    def _take_new_data(self, step: int) -> None:
        """It was read again, so what the steps lacked of the old says nothing."""
        self._counted, self._loaders.changed = self._loss.data, None
        self._census = Census() if self._counted.examples.augmented else self._census
        self._census.restart()
        self._drawing.restart(step, tally=step - self._origin <= OPENING)
        if not self._resemblance.burst:  # That began on fresh data, and is short.
            self._resemblance = Resemblance(unlike=self._resemblance.unlike)

    def _see_resemblance(self, step: int, findings: Findings, refresh: Callable[[], bool]) -> None:
        """Steps may be unlike our copy of data that has moved on. A new copy gets one more try."""
        data, seen = self._loss.data, self._resemblance
        may_retry = not (seen.unlike or seen.burst)
        seen.see(findings, len(data.examples) / data.examples.design_effect)
        if self._loss.setting().replacement and not data.is_sorted:
            seen.follow_up(step, findings)
        if may_retry and seen.unlike and refresh():
            self._take_new_data(step)
            self._resemblance = Resemblance(burst=BURST, burst_at=step)

    def _is_usual(self, findings: Findings, first: Findings) -> bool:
        looks = map(Look._make, findings.looks)
        found = all(look.places or look.due < 1 for look in looks)
        foreign = self._census.lost or self._drawing.coverage.partial or findings.fixed_change
        foreign = foreign or findings.stands_out or findings.easier or findings.retargeted > 0
        alike = Shape.seen(findings, first, self._loss).is_like(Shape.measured(self._loss))
        return bool(findings.factor and found and alike and not (foreign or findings.doubt))

    def _lasting_doubt(self) -> str | None:
        """One that holds for the whole run takes the place of any other."""
        foreign = self._census.scarce and not self._loss.data.examples.augmented
        other_loader = self._first_of_all(self._loaders.doubt(foreign))
        always = self._pattern.always = other_loader or self._pattern.always
        if always and always != self.doubt:
            self.doubt, self.doubted_since = always, -1
        return always

    def _compare_shape(self, step: int, seen: Shape, odd: list[Shape]) -> str | None:
        loss, ours = self._loss, Shape.measured(self._loss)
        if not seen.short:
            self._turns = changes.turns(self._turns, step, seen)
        if changes.take_turns(self._turns):
            other = Shape(*self._turns[-2][1])
            differing = f"Some steps differ: one {seen}, and another {other}. {words.UNFOLLOWED}"
            self._pattern.always = self._pattern.always or differing
            self._lasting_doubt()
        elif seen.is_like(ours, SAME_AS_TOLD if loss.is_told else changes.CHANGED):
            self._agree(step, certain=bool(seen.factor))
        elif changes.lasting([*odd, seen]):
            change = f"By step {step:,} a step {seen}."
            if changes.follow(loss, seen):
                if not self.agreed_at and self._first and seen.size == self._first.batch_size:
                    self.agreed_at, loss.redefinition.scale = -1, 1.0  # It was so from the start.
                self._drifts, self._followed = self._followed, True
                self.doubt = None
                return change
            change_is_new = not self.doubt
            self._raise_doubt(step, f"A step now {seen}. {words.UNFOLLOWED}", None)
            return change if change_is_new else None
        elif len(odd) + 1 < MOST_LOOKS:
            self._odd = [*odd, seen]
        elif changes.drifting([*odd, seen], ours) and changes.follow(loss, seen):
            self._drifts = True
            return "The loop's factor on the loss keeps changing."
        elif not any(one.is_near(ours) for one in (*odd, seen)):
            differing = f"Its steps differ among themselves; this one {seen}. {words.UNFOLLOWED}"
            self._raise_doubt(step, differing, None)
        return None

    def _agree(self, step: int, certain: bool) -> None:
        self.agreed_at = step
        if not self.doubt or self.doubt == words.EASIER:
            return
        recurring = self._rhythm.doubted(step, self._loss.setting().steps_per_epoch)
        cleared = certain or self.doubt.endswith(words.UNFOLLOWED)
        self._agreeing = (
            self._agreeing + 1 if cleared and not any(self._loss.from_all(recurring)) else 0
        )
        if self._agreeing >= IN_A_ROW:
            self._ended, self.doubt, self._agreeing = self.doubt, None, 0

    def _raise_doubt(self, step: int, doubt: str, since: int | None) -> None:
        """One that comes among the first steps has been true from the start."""
        early = step - self._origin <= OPENING + 1 or doubt in words.FROM_THE_START
        if not self.doubt and self._ended.endswith(doubt):  # It only comes and goes.
            self.doubt_all(doubt)
        elif not self.doubt:
            changed = f"By step {step:,} the loop has changed. {doubt}"
            self.doubt = doubt if early or doubt in (words.SKIPS, words.PART) else changed
            self.doubted_since = -1 if early else since
        self._agreeing = 0

    def _since(self, step: int, doubt: str) -> int:
        """Back to the first such step. What comes now and then was there an epoch before that."""
        if doubt == words.GROWING:
            return max(self._loss.from_all(self._pattern.exact_at)) or -1
        kind = self._kind if self._waiting or doubt == words.SKIPS else None
        recurs = doubt == words.SKIPS or (kind and kind.comes_and_goes)
        step -= (IN_A_ROW - 1) * (doubt == words.LATER_CHANGE)
        first = (kind.first if kind else step) - bool(recurs) * self._loss.setting().steps_per_epoch
        # The steps since the last one that agreed were not checked.
        return min(*self._loss.from_all(first - 1), self.agreed_at)

    def _first_of_all(self, doubt: str | None) -> str | None:
        return next(filter(None, self._loss.from_all(doubt)), None)
