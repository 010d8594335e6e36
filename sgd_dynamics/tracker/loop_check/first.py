"""Runs the check on a loop's first steps, and infers the loop's habits from them."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.collectives import gather
from sgd_dynamics.tracker.frames import loss_scale, stepping_scaler
from sgd_dynamics.tracker.loop_check import afterwards, preparation, words
from sgd_dynamics.tracker.loop_check.census import Census, Look
from sgd_dynamics.tracker.loop_check.drawing import Drawing
from sgd_dynamics.tracker.loop_check.examination import Examination
from sgd_dynamics.tracker.loop_check.findings import PREPARE, Findings, Mismatch
from sgd_dynamics.tracker.loop_check.pattern import Pattern
from sgd_dynamics.tracker.loop_check.switches import Switches
from sgd_dynamics.tracker.loop_check.witness import Witness
from sgd_dynamics.tracker.loop_loss import Habits, LoopLoss, factor_note

# A loop that steps when `i % 8 == 0` takes its first step after one batch, so two more are counted.
COUNTED_STEPS = 2
SAME, SAME_AS_TOLD = 0.02, 0.25
BLOWN_UP = 1e7  # A gradient of so many times the least that is checked belongs to a divergence.


class FirstCheck:
    """Unless `enabled` it sees nothing. Until it has `settled`, it may change `loss` or raise.

    `doubt` says why the steps are not on `loss`. A new one holds for all steps after
    `doubted_since`; whoever acts on that resets it.
    """

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._told = loss, loss.data.accumulate
        trained = loss.trained if enabled else []
        self._witness = Witness(loss.model, trained) if trained else None
        self.settled = self._witness is None
        self.doubt: str | None = None
        self.doubted_since: int | None = None
        self.first_buffers: dict[str, Tensor] = {}  # as the first forward pass found them
        self._first: Findings | None = None
        self._counts: list[int] = []
        self._turn = 0  # the step under examination
        self._origin = 0  # The steps that were taken before the tracker came.
        self._census, self._drawing, self._pattern = Census(), Drawing(), Pattern()
        self._switches = Switches(loss, bool(trained))
        # For the step's other optimizers: the gradients after backward, and their factor since.
        self._left: tuple[dict[Tensor, Tensor], float] | None = None
        self._notes: list[str] = []
        self._withdrawn: list[str] = []  # The notes that a second look has replaced.

    def remove(self) -> None:
        if self._witness:
            self._witness.remove()
        self.settled, self._witness = True, None

    def tell(self, batch: Any) -> None:
        if self._witness:
            self._witness.tell(batch)

    def upholds(self, note: str) -> bool:
        """Whether an earlier note still holds."""
        told = note == factor_note(self._loss.told_factor)
        return note not in self._withdrawn and not (told and self._loss.habits.factor)

    def doubt_all(self, doubt: str) -> None:
        """For what shows elsewhere than in a checked step."""
        if self._first and not self._pattern.always:
            self._pattern.always, self.doubt, self.doubted_since = doubt, doubt, -1

    def begin(self, optimizer: Optimizer) -> list[str]:
        """Call it when the first step has its gradient. It returns notes, or raises `Mismatch`."""
        if self._witness is None:
            return []
        findings = self._first = self._examine(self._witness, optimizer)
        if findings.refusal:
            raise Mismatch(findings.refusal)
        self.doubt = findings.doubt
        if not findings.passes:  # The loop makes its gradient without backward().
            self._witness.watch(self._loss.trained, detailed=True)
            if findings.factor and not math.isclose(findings.factor, self._loss.factor):
                self._loss.adopt(Habits(factor=findings.factor))
                return [factor_note(findings.factor)]
            return [] if findings.factor or findings.doubt else [words.BY_HAND]
        self._take_looks(1, findings.looks)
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
        if not self._first.passes:
            self._see_by_hand(self._witness, optimizer)
            return None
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
        self.settled, counts = True, set().union(*self._loss.from_all(self._counts))
        if len(counts) > 1 or counts <= {0, self._loss.passes}:
            return None
        return self._adopt(self._first, counts.pop())

    def see_another(self, optimizer: Optimizer) -> str | None:
        """A doubt, if a later optimizer of an examined step gets its gradient in another way."""
        if self._left is None:
            return None
        (left, ratio), findings = self._left, Findings()
        self._compare_afterwards(findings, left, optimizer)
        alike = math.isclose(findings.ratio or ratio, ratio, rel_tol=afterwards.HARMLESS)
        return None if alike and findings.doubt != afterwards.UNEVEN else afterwards.UNEVEN

    def _see_by_hand(self, witness: Witness, optimizer: Optimizer) -> None:
        """Such gradients may be stale or filtered, which the first does not show."""
        if not self.doubt and (doubt := self._examine(witness, optimizer).doubt):
            self.doubt, self.doubted_since = doubt, -1
        witness.watch(self._loss.trained, detailed=True)
        if len(self._counts) == COUNTED_STEPS:
            self.remove()

    def _take_looks(self, step: int, seen: Sequence[Sequence[Any]]) -> None:
        loss, looks = self._loss, list(map(Look._make, seen))
        self._census.see(step, looks, loss.setting().full_batch, loss.data.accumulate)
        if doubt := self._drawing.see(loss, step, step - self._origin, looks):
            self.doubt_all(doubt)

    def _compare_afterwards(
        self, findings: Findings, left: dict[Tensor, Tensor], optimizer: Optimizer
    ) -> None:
        loss = self._loss
        afterwards.compare(findings, left, optimizer, loss_scale(), loss.ranks, loss.together)

    def _examine(
        self, witness: Witness, optimizer: Optimizer, floor: float | None = None
    ) -> Findings:
        """The most telling of the ranks' findings. `floor` is given in a later check."""
        witness.join_pieces()
        findings = Findings(witness.passes, accumulate=max(1, len(witness.portions)))
        findings.direct = self._first is None or self._first.direct
        self._compare_afterwards(findings, witness.left, optimizer)
        witness.tap.close()
        if floor is None and not witness.portions:
            witness.take_gradients_as_they_are()
        if witness.portions and (
            floor is None or floor <= findings.norm <= (BLOWN_UP * floor or math.inf)
        ):
            self._fill_in(findings, witness, loss_scale(), first=floor is None)
        # Fewer than make a step are an epoch's leftovers, and a gradient scaler skips steps too.
        cleared = witness.dropped(reached=True) >= findings.accumulate and not stepping_scaler()
        if findings.passes and (cleared or witness.dropped(reached=False)):
            findings.doubt = words.SKIPS
        alone = len(self._loss.optimizers) == 1
        stale = alone and not witness.portions and _has_gradient(optimizer)
        if (witness.carried or stale) and floor is not None:
            findings.doubt = words.CARRIED
        if self._switches.found:
            findings.doubt = words.SWITCHED
        if self._loss.together:
            found = [Findings(**fields) for fields in gather(asdict(findings))]
            findings = max(found, key=lambda f: (bool(f.refusal), bool(f.doubt), bool(f.factor)))
        self._left = (dict(witness.left), findings.ratio) if findings.ratio else None
        return findings

    def _fill_in(self, findings: Findings, witness: Witness, scale: float, first: bool) -> None:
        findings.tried = True
        if self._first is None:
            calls = (call for portion in witness.portions for call in portion.calls)
            self.first_buffers = next(filter(None, (call.buffers for call in calls)), {})
        try:
            # A wrong guess at the batch may make the loss warn.
            with untouched(witness.trained[0].device), warnings.catch_warnings(action="ignore"):
                Examination(witness, self._loss, scale, findings, first).run(self._turn)
            findings.examined = True
        except Mismatch as mismatch:
            findings.refusal = str(mismatch)
        except Exception as error:  # If the set-up is at fault, the first measurement says how.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            findings.batch_size = None
            findings.notes.append(words.UNCHECKED.format(cause=cause))

    def _adopt(self, findings: Findings, passes: int) -> list[str]:
        """Take every step to be like the first, but with so many backward passes."""
        loss, stretch, notes = self._loss, passes / findings.passes, list(findings.notes)
        accumulate = max(1, round(findings.accumulate * stretch))
        if accumulate == loss.batches < self._told:  # The step is over all the data.
            accumulate = self._told
        size = findings.batch_size if loss.told_batch_size or findings.pieces else None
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


def _has_gradient(optimizer: Optimizer) -> bool:
    weights = (p for group in optimizer.param_groups for p in group["params"])
    return any(p.grad is not None and bool(p.grad.any()) for p in weights)
