"""Runs the check over a loop's first steps, and corrects the tracker's loss by what it finds."""

import math
import warnings
from dataclasses import asdict, replace

from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.collectives import gather
from sgd_dynamics.tracker.frames import stepping_scaler
from sgd_dynamics.tracker.loop_check.examination import Examination
from sgd_dynamics.tracker.loop_check.findings import Findings, Mismatch
from sgd_dynamics.tracker.loop_check.witness import Witness
from sgd_dynamics.tracker.loop_loss import Habits, LoopLoss, factor_note
from sgd_dynamics.tracker.watch.sensor import unscaled_norm

# A loop that steps when `i % 8 == 0` takes its first step after one batch, so two more are counted.
COUNTED_STEPS = 2
SAME, SAME_AS_TOLD = 0.02, 0.25


class LoopCheck:
    """Unless `enabled` it sees nothing. Until it is `done`, it may change `loss` once more."""

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._told = loss, loss.data
        trained = loss.trained if enabled else []
        self._witness = Witness(loss.model, trained) if trained else None
        self._findings: Findings | None = None
        self._counts: list[int] = []
        self._notes: list[str] = []
        self.done = self._witness is None
        self._withdrawn: list[str] = []  # The notes that a second look has replaced.

    def stop(self) -> None:
        self.done = True
        if self._witness:
            self._witness.leave_weights()

    def remove(self) -> None:
        self.done = True
        if self._witness:
            self._witness.remove()

    def examine(self, optimizer: Optimizer) -> list[str]:
        """Call it when the first step has its gradient. It returns notes, or raises `Mismatch`."""
        if self.done or self._witness is None:
            return []
        findings = self._findings = self._agreed(self._examine(self._witness, optimizer))
        self._witness.only_count()
        if findings.refusal:
            raise Mismatch(findings.refusal)
        if not findings.passes:  # The loop makes its gradient without backward().
            self.stop()
            return []
        stretch = max(1, min(self._told.accumulate, self._loss.batches) / findings.accumulate)
        if findings.factor and stretch > 1:
            planned = self._loss.expected(self._told.accumulate)
            fits = math.isclose(findings.factor * findings.later * stretch, planned, rel_tol=SAME)
            stretch = stretch if fits else 1
        return self._adopt(findings, round(findings.passes * stretch))

    def count(self) -> list[str] | None:
        """Call it when a later step has its gradient. Notes mean that `loss` has changed."""
        if self.done or self._witness is None or self._findings is None:
            return None
        self._counts.append(self._witness.passes)
        self._witness.only_count()
        if len(self._counts) < COUNTED_STEPS:
            return None
        self.stop()
        counts = {*self._counts}
        counts = set().union(*gather(counts)) if self._loss.together else counts
        if len(counts) > 1 or counts <= {0, self._loss.passes}:
            return None
        return self._adopt(self._findings, counts.pop())

    def upholds(self, note: str) -> bool:
        """Whether an earlier note still holds."""
        told = note == factor_note(self._loss.told_factor)
        return note not in self._withdrawn and not (told and self._loss.habits.factor)

    def _examine(self, witness: Witness, optimizer: Optimizer) -> Findings:
        findings = Findings(witness.passes, accumulate=max(1, len(witness.portions)))
        if not witness.portions:
            return findings
        scaler, weights = stepping_scaler(), witness.trained
        scale = scaler.get_scale() if scaler else 1.0
        stepping = (p for group in optimizer.param_groups for p in group["params"])
        used: dict[Tensor, float] = {
            p: float(unscaled_norm(optimizer, [p.grad])) for p in stepping if p.grad is not None
        }
        findings.compare_norms({p: float(n) / scale for p, n in witness.norms.items()}, used)
        witness.leave_model()
        try:
            # A wrong guess at the batch may make the loss warn.
            with untouched(weights[0].device), warnings.catch_warnings(action="ignore"):
                Examination(witness, self._loss, scale, findings).run()
        except Mismatch as mismatch:
            findings.refusal = str(mismatch)
        except Exception as error:  # If the set-up is at fault, the first measurement says how.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            findings.notes.append(f"The loss could not be checked against the loop's ({cause}).")
        return findings

    def _agreed(self, findings: Findings) -> Findings:
        """The most telling of the ranks' findings."""
        if not self._loss.together:
            return findings
        found = [Findings(**fields) for fields in gather(asdict(findings))]
        return max(found, key=lambda one: (one.refusal is not None, one.factor is not None))

    def _adopt(self, findings: Findings, passes: int) -> list[str]:
        """Take every step to be like the first, but with so many backward passes."""
        loss, stretch, notes = self._loss, passes / findings.passes, list(findings.notes)
        accumulate = max(1, round(findings.accumulate * stretch))
        if accumulate == loss.batches < self._told.accumulate:  # The step is over all the data.
            accumulate = self._told.accumulate
        size = findings.batch_size if loss.told_batch_size else None
        habits = Habits(passes, accumulate, size, None, findings.later, findings.uniform)
        loss.adopt(habits)
        if size:
            notes.append(f"The loop's batches hold {size} examples, and that is what was measured.")
        if accumulate != self._told.accumulate:
            notes.append(f"The loop takes a step every {accumulate} batches; b and k allow for it.")
        if findings.factor:
            total, expected = findings.factor * findings.later * stretch, loss.expected(accumulate)
            if not math.isclose(total, expected, rel_tol=SAME_AS_TOLD if loss.is_told else SAME):
                loss.adopt(replace(habits, factor=total))
                notes.append(factor_note(total))
        if not findings.uniform and loss.ranks == 1:
            notes.append(
                "After backward the loop changes the gradients by more than one common factor, as "
                "clipping by value does. The criteria do not allow for that; update/ratio does."
            )
        self._withdrawn, self._notes = self._notes, notes
        return notes
