"""Runs the check on a loop's first steps, and again now and then."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from torch.optim import Optimizer

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.collectives import gather
from sgd_dynamics.tracker.frames import stepping_scaler
from sgd_dynamics.tracker.loop_check import afterwards, changes, preparation
from sgd_dynamics.tracker.loop_check.changes import Shape
from sgd_dynamics.tracker.loop_check.examination import Examination
from sgd_dynamics.tracker.loop_check.findings import PREPARE, Findings, Mismatch
from sgd_dynamics.tracker.loop_check.glance import Glance
from sgd_dynamics.tracker.loop_check.witness import Witness
from sgd_dynamics.tracker.loop_loss import Habits, LoopLoss, factor_note

# A loop that steps when `i % 8 == 0` takes its first step after one batch, so two more are counted.
COUNTED_STEPS = 2
# Later checks come at measurements, after a spike, when a glance sees a change, and else at gaps of
# a quarter of the steps so far. An odd step is followed by more looks, to see whether it lasts.
SHORTEST_GAP, LONGEST_GAP, MOST_LOOKS = 8, 512, 3
SAME, SAME_AS_TOLD = 0.02, 0.25
UNFOLLOWED = "The measurements cannot follow that."
OTHER_DATA = "Its examples are not in the data that is measured. Start a tracker for the new data."
ROUNDING = 1e-3  # A gradient that has shrunk to this share of the first may be mostly rounding.


class LoopCheck:
    """Unless `enabled` it sees nothing. Until it has `settled`, it may change `loss` or raise.

    After that `loss` follows a lasting change, or `doubt` says why the latest step seen was not on
    it. `agreed_at` is the latest step that was seen to be as measured.
    """

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._told = loss, loss.data.accumulate
        trained = loss.trained if enabled else []
        self._witness = Witness(loss.model, trained) if trained else None
        self.settled = self._witness is None
        self.doubt: str | None = None
        self._first: Findings | None = None
        self._counts: list[int] = []
        self._checked_at, self.due = 0, False
        self.agreed_at = 0
        self._odd: list[Shape] = []  # of the latest steps, if they were not as measured
        self._glance: Glance | None = None
        self._glanced: list[list[int]] = []  # at the latest check or soon after, and most lately
        self._notes: list[str] = []
        self._withdrawn: list[str] = []  # The notes that a second look has replaced.

    def remove(self) -> None:
        if self._witness:
            self._witness.remove()
        self._end_glance()
        self.settled, self._witness = True, None

    def tell(self, batch: Any) -> None:
        if self._witness:
            self._witness.tell(batch)

    def upholds(self, note: str) -> bool:
        """Whether an earlier note still holds."""
        told = note == factor_note(self._loss.told_factor)
        return note not in self._withdrawn and not (told and self._loss.habits.factor)

    def state_dict(self) -> dict[str, Any]:
        first = self._first and asdict(self._first)
        later = {"agreed_at": self.agreed_at, "odd": list(map(tuple, self._odd))}
        later |= {"glanced": self._glanced, "habits": asdict(self._loss.habits)}
        return {"first": first, "doubt": self.doubt, "checked_at": self._checked_at, **later}

    def resume(self, state: Mapping[str, Any] | None) -> None:
        """Go on with a run whose first steps are past."""
        if state and state["first"] and self._witness:
            self._first, self.settled = Findings(**state["first"]), True
            self.doubt, self._checked_at = state["doubt"], state["checked_at"]
            self.agreed_at, self._glanced = state["agreed_at"], state["glanced"]
            self._odd = list(map(Shape._make, state["odd"]))
            if (habits := Habits(**state["habits"])) != self._loss.habits:
                self._loss.follow(habits)
            self._witness.rest()
        else:
            self.remove()

    # The first steps

    def begin(self, optimizer: Optimizer) -> list[str]:
        """Call it when the first step has its gradient. It returns notes, or raises `Mismatch`."""
        if self._witness is None:
            return []
        findings = self._first = self._examine(self._witness, optimizer)
        if findings.refusal:
            raise Mismatch(findings.refusal)
        if not findings.passes:  # The loop makes its gradient without backward().
            self.remove()
            return []
        self.doubt = findings.doubt
        self._witness.watch(self._loss.trained, detailed=findings.preparation is not None)
        stretch = max(1, min(self._told, self._loss.batches) / findings.accumulate)
        if findings.factor and stretch > 1:
            planned = self._loss.expected(self._told)
            fits = math.isclose(findings.factor * findings.later * stretch, planned, rel_tol=SAME)
            stretch = stretch if fits else 1
        return self._adopt(findings, round(findings.passes * stretch))

    def settle(self, optimizer: Optimizer) -> list[str] | None:
        """The same for the next steps, until it has settled. Notes mean that `loss` has changed."""
        if self._witness is None or self._first is None:
            return None
        self._counts.append(self._witness.passes)
        if suspected := self._first.preparation:
            seen = self._examine(self._witness, optimizer).preparation
            if seen and preparation.same(seen, suspected):
                raise Mismatch(
                    f"The loop multiplies the data's inputs by {seen[0]:.3g} and adds "
                    f"{seen[1]:.3g} before the model sees them. {PREPARE}"
                )
        if len(self._counts) < COUNTED_STEPS:
            self._witness.watch(self._loss.trained, detailed=bool(suspected))
            return None
        self._witness.rest()
        self.settled, counts = True, {*self._counts}
        counts = set().union(*gather(counts)) if self._loss.together else counts
        if len(counts) > 1 or counts <= {0, self._loss.passes}:
            return None
        return self._adopt(self._first, counts.pop())

    # Later steps

    @property
    def suspicious(self) -> bool:
        """Whether the latest step was larger than those measured, which may not last."""
        return bool(self._odd) and self._odd[-1].exceeds(Shape.measured(self._loss))

    def expect(self, step: int, measured: bool, spiked: bool = False) -> None:
        """Call it before the batches of each step, which is `measured` if a record follows it."""
        if not self.settled or self._witness is None:
            return
        gap = step - self._checked_at
        changed = self._glanced[:1] != self._glanced[-1:] and gap >= step // 32
        wanted = measured or gap >= min(LONGEST_GAP, step // 4)
        if self._odd or spiked or changed or (wanted and gap >= SHORTEST_GAP):
            self._witness.watch(self._loss.trained, detailed=True)
            self.due = True
        elif step % max(SHORTEST_GAP, min(64, 2 ** step.bit_length() // 128)) == 1:
            self._glance = Glance(self._loss.trained, Shape.measured(self._loss).size)

    def end_step(self) -> None:
        if seen := self._end_glance():
            seen = [n for one in gather(seen) for n in one] if self._loss.together else seen
            self._glanced = [*self._glanced[:1], seen]

    def repeat(self, step: int, optimizer: Optimizer) -> str | None:
        """Call it when the step has its gradient. It describes a change that has now lasted."""
        if not (self.due and self._witness and self._first):
            return None
        findings = self._examine(self._witness, optimizer, ROUNDING * self._first.norm)
        self._witness.rest()
        self.due, self._checked_at, self._glanced = False, step, self._glanced[-1:]
        odd, self._odd = self._odd, []
        doubt, change = findings.refusal or findings.doubt, None
        if self._first.from_data and findings.from_data is False:
            doubt = doubt or OTHER_DATA
        ours, seen = Shape.measured(self._loss), Shape.seen(findings, self._first, self._loss)
        if doubt or not findings.examined:
            pass
        elif seen.is_like(ours, SAME_AS_TOLD if self._loss.is_told else changes.CHANGED):
            self.agreed_at = step
            if seen.factor or (self.doubt or "").endswith(UNFOLLOWED):
                self.doubt = None
        elif changes.lasting([*odd, seen]):
            change = None if self.doubt else f"By step {step:,} a step {seen}."
            if changes.follow(self._loss, seen):
                change, self.doubt = f"By step {step:,} a step {seen}.", None
            else:
                doubt = f"A step now {seen}. {UNFOLLOWED}"
        elif len(odd) + 1 < MOST_LOOKS:
            self._odd = [*odd, seen]
        elif not any(_is_near(one, ours) for one in (*odd, seen)):
            doubt = f"Its steps differ among themselves; this one {seen}. {UNFOLLOWED}"
        if doubt:
            self.doubt = self.doubt or f"By step {step:,} the loop has changed. {doubt}"
        return change

    # Helpers

    def _end_glance(self) -> list[int] | None:
        glance, self._glance = self._glance, None
        return glance.end() if glance else None

    def _examine(
        self, witness: Witness, optimizer: Optimizer, floor: float | None = None
    ) -> Findings:
        """The most telling of the ranks' findings. `floor` is given in a later check."""
        findings = Findings(witness.passes, accumulate=max(1, len(witness.portions)))
        scaler, loss = stepping_scaler(), self._loss
        scale = scaler.get_scale() if scaler else 1.0
        afterwards.compare(findings, witness.left, optimizer, scale, loss.ranks, loss.together)
        witness.leave_model()
        if witness.portions and (floor is None or findings.norm >= floor):
            self._fill_in(findings, witness, scale, first=floor is None)
        if not self._loss.together:
            return findings
        found = [Findings(**fields) for fields in gather(asdict(findings))]
        return max(found, key=lambda one: (bool(one.refusal), bool(one.doubt), bool(one.factor)))

    def _fill_in(self, findings: Findings, witness: Witness, scale: float, first: bool) -> None:
        try:
            # A wrong guess at the batch may make the loss warn.
            with untouched(witness.trained[0].device), warnings.catch_warnings(action="ignore"):
                Examination(witness, self._loss, scale, findings, first).run()
            findings.examined = True
        except Mismatch as mismatch:
            findings.refusal = str(mismatch)
        except Exception as error:  # If the set-up is at fault, the first measurement says how.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            findings.notes.append(f"The loss could not be checked against the loop's ({cause}).")

    def _adopt(self, findings: Findings, passes: int) -> list[str]:
        """Take every step to be like the first, but with so many backward passes."""
        loss, stretch, notes = self._loss, passes / findings.passes, list(findings.notes)
        accumulate = max(1, round(findings.accumulate * stretch))
        if accumulate == loss.batches < self._told:  # The step is over all the data.
            accumulate = self._told
        size = findings.batch_size if loss.told_batch_size else None
        habits = Habits(passes, accumulate, size, None, findings.later, findings.uniform)
        loss.adopt(habits)
        if size:
            notes.append(f"The loop's batches hold {size} examples, and that is what was measured.")
        if accumulate != self._told:
            notes.append(f"The loop takes a step every {accumulate} batches; b and k allow for it.")
        if findings.factor:
            total, expected = findings.factor * findings.later * stretch, loss.expected(accumulate)
            if not math.isclose(total, expected, rel_tol=SAME_AS_TOLD if loss.is_told else SAME):
                loss.adopt(replace(habits, factor=total))
                notes.append(factor_note(total))
        self._withdrawn, self._notes = self._notes, notes
        return notes


def _is_near(seen: Shape, ours: Shape) -> bool:
    """In the examples of a step, and in its factor."""
    ratios = [seen.accumulate * seen.size / (ours.accumulate * ours.size)]
    ratios += [seen.factor / ours.factor] if seen.factor and ours.factor else []
    return all(math.isclose(ratio, 1, rel_tol=SAME_AS_TOLD) for ratio in ratios)
