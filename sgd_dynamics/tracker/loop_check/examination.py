"""Compares the loss of a loop's first step with ours.

The loop's batch is looked for in its variables, and among our examples. Where our gradient on it is
a multiple of the loop's, that is the factor. Where the batch is certain and it is not, the losses
differ. Where it is not found, as under mixup, only large differences are believed.
"""

import math
from collections.abc import Sequence
from typing import Any

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.random_streams import stream_states
from sgd_dynamics.tracker.frames import tensors_in
from sgd_dynamics.tracker.loop_check import (
    accumulation,
    blurred,
    candidates,
    given,
    handmade,
    inputs,
    resemblance,
    targets,
    unmatched,
    words,
)
from sgd_dynamics.tracker.loop_check.calls import Rewind, stay
from sgd_dynamics.tracker.loop_check.evidence import (
    NOTICEABLE,
    TOLERANCE,
    Evidence,
)
from sgd_dynamics.tracker.loop_check.findings import PREPARE, WHOLE_LOSS, Mismatch
from sgd_dynamics.tracker.loop_check.gradients import Fit, norm, rounded, whole_ratio
from sgd_dynamics.tracker.loop_check.index import index_of, row_keys
from sgd_dynamics.tracker.loop_check.replay import SAME_OUTPUTS, Trial, output_distance

LOOKUP = 16  # The loop's examples are looked for among this many times the measured ones.


class Examination(Evidence):
    """`run` fills in `findings`, or raises `Mismatch`."""

    def run(self, turn: int) -> None:
        """`turn` picks the batch of ours that a step is set beside."""
        ours, batches = given.first_trial(self), len(self.portions)
        calls = [call for portion in self.portions for call in portion.calls]
        if calls and ours.calls:
            if ours.drew and len({call.batch for call in calls}) > len(self.portions):
                calls = [one.calls[0] for one in self.portions if one.calls]  # as in a rollout
            rows = self.findings.count_batches(calls, ours.calls)
            batches = self.findings.accumulate
            self.by_rows = ours.calls[0].rows == self.groups[0].size
            if self.by_rows:
                self.findings.count_rows(rows, self.size, self.loss.data.examples.population)
                # Pieces without losses of their own share the batch's, as in a gradient cache.
                pieces = self.findings.accumulate < len(rows) and not math.isnan(self.last.loss)
                if pieces and not self.loss.is_divisible:
                    self.findings.take_pieces_for_batches(rows)
        given.look_for_our_examples(self, ours)
        attacks = self.probed and not any(call.probing for call in (*calls, *ours.calls))
        if attacks and calls and ours.calls and not self.findings.unchanged:
            self.findings.doubt = words.ADVERSARIAL
        if not 0 < norm(self.gradient) < math.inf:
            return
        fit, joined = None, self.last.by_hand and self.last.passes > 1
        if (self.findings.accumulate if joined else batches) <= len(self.portions):
            by_rows = self.by_rows and not joined
            guesses = candidates.from_variables(self.last, self.groups[0], self.size, by_rows)
            fit = self._fit_on_told() or next(filter(None, map(self._fit_on, guesses)), None)
            if fit and self._is_part_of_a_batch():
                fit = self._fit_on_whole_batch()
            elif self.last.by_hand:
                self._judge_by_hand(guesses)
                return
            else:
                fit = fit or self._fit_on_our_copy(guesses)
        if fit:
            self._require_our_targets()
            self._settle(fit)
            self.findings.regrouped = handmade.regrouped(self)
        elif not (self.findings.factor or self.last.by_hand):
            unmatched.examine(self, len(ours.calls), batches)
        if not (self.first or self.drew or self.loss.data.examples.augmented):
            given.look_for_a_fixed_change(self, matched=bool(fit))
        if self.by_rows and self.calls and ours.calls and not self.findings.doubt:
            unmatched.doubt_shapes(self, ours.calls[0], self.matched if fit else None)
        known = fit and self.findings.unchanged and not index_of(self.loss.data.examples).twins
        if not (self.first or known or batches > len(self.portions)):
            resemblance.compare(self, fit.factor if fit else self.measured_share, turn)

    def _fit_on(self, batch: Any, rewind: Rewind = stay) -> Fit | None:
        try:
            self.trials.append(self.replay.trial(batch, rewind=rewind))
            self.tried.append(batch)
        except Exception:  # The guess was no batch at all.
            return None
        trial = self.trials[-1]
        fit: Fit | None = Fit.of(self.last.loss, self.gradient, trial)
        if not (fit and fit.holds(self.tolerance)):
            fit = blurred.fit(self, batch, trial)
        if not (fit and self._fed_alike(trial)):
            return None
        self.matched, theirs = batch, self.last.outline
        if theirs and trial.outline and 0 < len(self.calls) == len(trial.calls):
            self.findings.dormant = theirs.exceeds(trial.outline)
        elif theirs and trial.outline and len({call.digest for call in self.calls}) == 1:
            self.findings.dormant = theirs.adds_to(trial.outline)
        if self.first:
            given.require_alike(self, batch, [group.data for group in self.groups])
        if self.groups[0].divisible:
            rows, n = Batch.of(batch).size, self.loss.data.examples.population
            if rows > self.size:
                self.findings.batch_size = rows
            elif not self.calls:
                self.findings.count_rows([rows] * len(self.portions), self.size, n)
        return fit

    def _fed_alike(self, trial: Trial) -> bool:
        """Under a normalization layer, a batch has the same gradient before it is prepared."""
        firsts = (tensors(call.inputs) for call in (*self.calls[:1], *trial.calls[:1]))
        pairs = zip(*firsts, strict=False) if self.calls and trial.calls else ()
        return not any(inputs.difference(ours, [theirs], shuffled=False) for theirs, ours in pairs)

    def _fit_on_told(self) -> Fit | None:
        """Where no hook sees the model's calls, a loop that draws only what we do is no mixup."""
        # A loop that hands a batch over after its backward pass leaves the first without one.
        if self.calls or not self.portions[0].told or not (told := self.last.told):
            return None
        tried = len(self.trials)
        fit = self._fit_on(told.batch, told.rewind)
        drew_alike = told.after == stream_states(self.weights[0].device)
        for trial in () if fit else self.trials[tried:]:
            if drew_alike and not self.is_blurred(trial):
                repeated = self.replay.trial(told.batch, again=True, rewind=told.rewind)
                if math.isclose(repeated.loss, trial.loss, rel_tol=1e-5):
                    self._refuse(Fit.of(self.last.loss, self.gradient, trial), trial)
        return fit

    def _fit_on_our_copy(self, guesses: Sequence[Any]) -> Fit | None:
        """If the loop's inputs are examples as they stand, we know its targets and must agree."""
        batch, tried = self._our_copy(guesses), len(self.trials)
        if batch is None:
            return None
        fit = self._fit_on(batch)
        for trial in () if fit else self.trials[tried:]:
            if trial.drew:
                continue
            outputs = ([t for c in calls for t in c.outputs] for calls in (trial.calls, self.calls))
            redrawn = self.replay.trial(batch, again=True).loss
            if not math.isclose(redrawn, trial.loss, rel_tol=1e-5):
                blurred.judge_unrepeated(self, batch, trial)
            elif self.is_blurred(trial):
                blurred.refuse(self, batch, trial)
            elif output_distance(*outputs) <= max(SAME_OUTPUTS, self.blur.outputs):
                self._refuse(Fit.of(self.last.loss, self.gradient, trial), trial)
        return fit

    def _our_copy(self, guesses: Sequence[Any]) -> Any:
        if targets.depend_on_the_batch(self.loss.data.examples):
            return None
        reach = 1 if self.loss.together else LOOKUP  # Reading more may need all ranks.
        batch = candidates.among(self.loss.data, self.last, reach)
        return (
            candidates.vouched(self.loss.data, self.last, reach, guesses)
            if batch is None
            else batch
        )

    def _is_part_of_a_batch(self) -> bool:
        """Whether the loop holds a whole batch, of which the step took only some rows."""
        rows = sum(call.rows or 0 for portion in self.portions for call in portion.calls)
        if not (self.by_rows and self.calls and rows < self.size < self.loss.setting().n):
            return False
        first = tensors(self.calls[0].inputs)[0]
        keys, shape = set(row_keys(first)), (self.size, *first.shape[1:])
        held = (t for t in tensors_in(self.calls[0].variables) if not t.is_nested)
        return any(keys and t.shape == shape and keys <= set(row_keys(t)) for t in held)

    def _fit_on_whole_batch(self) -> Fit | None:
        """`loss_fn` may leave out the same rows."""
        guesses = candidates.from_variables(self.last, self.groups[0], self.size, by_rows=False)
        whole = (guess for guess in guesses if Batch.of(guess).size == self.size)
        self.findings.batch_size = None
        if fit := next(filter(None, map(self._fit_on, whole)), None):
            return fit
        raise Mismatch(
            "The loop trains on some rows of each batch, but all would be measured. Choose them "
            f"in forward= too. {WHOLE_LOSS}"
        )

    def _judge_by_hand(self, guesses: Sequence[Any]) -> None:
        """The loop set the gradients itself, so its loss is unknown and they may be clipped."""
        if (batch := self._our_copy(guesses)) is not None:
            self._fit_on(batch)
        fits = (Fit.of(math.nan, self.gradient, trial) for trial in self.trials)
        fit = min(fits, key=lambda one: one.distance, default=None)
        if fit and fit.distance < self.tolerance and fit.factor > 0:
            whole = whole_ratio(fit.factor, 1e-4, 4096)
            self.findings.factor = whole or (rounded(fit.factor, 1e-4) if fit.factor > 1 else None)
        elif batch is not None and self.replay.is_repeatable():
            self.findings.doubt = (
                "The loop makes its gradients without backward(), and on its own batch they are "
                "not those of loss_fn."
            )

    def _refuse(self, fit: Fit, trial: Trial) -> None:
        if math.isclose(fit.loss_factor, self.share, rel_tol=1e-5):
            self.findings.factor = self.share * self.times
            self.doubt_hooks(fit.layer)
        elif fit.distance < 10 * NOTICEABLE and fit.factor < 0:
            raise Mismatch(f"The loop's step raises loss_fn and does not lower it. {WHOLE_LOSS}")
        elif fit.distance < 10 * NOTICEABLE:
            raise Mismatch(
                f"On the loop's own batch, its gradient is {fit.factor:.3g} times loss_fn's, but "
                f"its loss is {fit.loss_factor:.3g} times. So it descends a function of that "
                f"loss, such as its logarithm, or it softens its targets. {WHOLE_LOSS}"
            )
        elif math.isfinite(fit.distance):
            scale = self.replay.scale
            theirs = f"descends {self.last.loss / scale:.6g}"
            theirs = "calls backward() on many values" if math.isnan(self.last.loss) else theirs
            raise Mismatch(
                f"On the loop's own batch, loss_fn gives {trial.loss / scale:.6g} where the loop "
                f"{theirs}, and no constant factor explains it: the "
                f"gradients of {self.name(fit.layer)} differ by {fit.distance:.1%}. So the loop "
                "has another loss term, reshapes the outputs, or prepares its batches (prepare=). "
                f"{WHOLE_LOSS}"
            )

    def _require_our_targets(self) -> None:
        targets.compare(self)
        if targets.is_no_chance(self.findings.retargeted, self.size, self.loss.data.examples):
            raise Mismatch(f"{words.TARGETS} {PREPARE}")

    def _settle(self, fit: Fit) -> None:
        error = max(1e-4, 2 * fit.distance, self.last.arithmetic.rounding / 8)
        factor = rounded(fit.factor * self.times, error)
        if len(self.portions) > 1:
            accumulation.doubt_earlier_outputs(self)
            accumulation.doubt_unequal_pieces(self, fit)
            factor = accumulation.allow_for_earlier(self, fit, factor)
        self.findings.factor = factor
        if abs(fit.loss_factor / fit.factor - 1) > 2 * self.tolerance:
            self.findings.notes.append(words.OFFSET)
        exact = self.tolerance == TOLERANCE and not (fit.blurred or self.last.arithmetic.is_coarse)
        if exact and (fit.distance < NOTICEABLE or self.is_deterministic()):
            self.findings.distance = fit.distance
