"""Compares the loss of a loop's first step with ours.

The loop's batch is looked for in its variables, and among our examples. Where our gradient on it is
a multiple of the loop's, that is the factor. Where the batch is certain and it is not, the losses
differ. Where it is not found, as under mixup, only large differences are believed.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from sgd_dynamics import torch_private
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors, with_tensors
from sgd_dynamics.objective.random_streams import stream_states
from sgd_dynamics.tracker.loop_check import candidates, inputs, preparation, sizes
from sgd_dynamics.tracker.loop_check.findings import PREPARE, WHOLE_LOSS, Findings, Mismatch
from sgd_dynamics.tracker.loop_check.gradients import Fit, norm, rounded, worst_layer
from sgd_dynamics.tracker.loop_check.replay import Replay, Trial, as_layer, same_outputs
from sgd_dynamics.tracker.loop_check.witness import Call, Witness
from sgd_dynamics.tracker.loop_loss import LoopLoss

TOLERANCE, HALF_TOLERANCE = 0.02, 0.08
# How many of our batches show the range of inputs, and that of losses and gradients.
INPUT_BATCHES, GRADIENT_BATCHES = 64, 6
MOST_BATCHES = 512
LOOKUP = 16  # The loop's examples are looked for among this many times the measured ones.


class Examination:
    """Fills in `findings`, or raises `Mismatch`. `scale` is the gradient scaler's.

    Only at the `first` steps, where augmentation's effect is small, are sizes compared.
    """

    def __init__(
        self, witness: Witness, loss: LoopLoss, scale: float, findings: Findings, first: bool
    ) -> None:
        self.first = first
        self.portions, self.probed = witness.portions, witness.probed
        self.loss, self.findings, self.last = loss, findings, witness.portions[-1]
        self.calls = self.last.calls
        self.replay = Replay(loss, witness.trained, self.calls, scale)
        self.weights = list(self.replay.weights.values())
        self.gradient = [
            as_layer(self.last.gradient.get(p, torch.zeros(p.shape, dtype=p.dtype, device="cpu")))
            for p in self.weights
        ]
        self.groups = loss.groups[:INPUT_BATCHES]
        self.size = loss.data.examples.batch_size or self.groups[0].size
        dtypes = {*(p.dtype for p in self.weights), *(call.autocast for call in self.calls)}
        half = dtypes & {torch.float16, torch.bfloat16} or scale != 1 or not self.calls
        self.tolerance = HALF_TOLERANCE if half else TOLERANCE
        self.trials: list[Trial] = []
        self.by_rows = False  # Whether the model's first input has a row for each example.

    def run(self) -> None:
        ours, batches = self._first_trial(), len(self.portions)
        calls = [call for portion in self.portions for call in portion.calls]
        if calls and ours.calls:
            rows = self.findings.count_batches(calls, ours.calls)
            batches = self.findings.accumulate
            self.by_rows = ours.calls[0].rows == self.groups[0].size
            if self.by_rows:
                self.findings.count_rows(rows, self.size, self.loss.data.examples.population)
            if self.by_rows and self.calls:
                self._look_for_our_examples(self.calls[0])
            if self.probed and not any(call.probing for call in (*calls, *ours.calls)):
                self.findings.doubt = (
                    "The loop makes its inputs from a gradient, as adversarial training does, "
                    "but the data's own are measured. Put that step into forward=."
                )
        if not 0 < norm(self.gradient) < math.inf:
            return
        fit = None
        if batches <= len(self.portions):
            guesses = candidates.from_variables(self.last, self.groups[0], self.size, self.by_rows)
            fit = self._fit_on_told() or next(filter(None, map(self._fit_on, guesses)), None)
            fit = fit or self._fit_on_our_copy()
        if fit:
            self._settle(fit)
        elif not self.findings.factor:
            self._require_no_other_term()
            self._doubt_arguments()
            if self.first:
                self._compare_sizes(batches)

    @property
    def _times(self) -> int:
        """The step's factor over that of one portion. Pieces of a summed batch add up to it."""
        count, accumulate = len(self.portions), self.findings.accumulate
        return accumulate if count > accumulate and self.loss.is_sum else count

    @property
    def _share(self) -> float:
        """The factor on one portion's loss, if the loop is as we were told."""
        seen = self.findings.accumulate
        planned = max(seen, self.loss.data.accumulate)
        return self.loss.expected(planned) * seen / (planned * self._times * self.findings.later)

    # What goes into the model

    def _first_trial(self) -> Trial:
        compared = self.loss.groups[:MOST_BATCHES] if self.calls and self.first else []
        if ours := self.replay.first_calls([group.data for group in compared]):
            self._require_alike(
                self.calls[0].inputs, [call.inputs for call in ours[:INPUT_BATCHES]]
            )
            firsts = [tensors(call.inputs)[:1] for call in (self.calls[0], *ours)]
            if all(firsts):
                theirs, *known = (tensor for (tensor,) in firsts)
                held, n = self.calls[0].variables, self.loss.data.examples.population
                self.findings.preparation = preparation.find(theirs, known, held, n)
        try:
            return self.replay.trial(self.groups[0].data)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            kinds = [inputs.kinds(call.inputs) for call in (*self.calls[:1], *ours[:1])]
            if len(set(kinds)) < 2 or len(set(map(len, kinds))) > 1:
                raise
            raise Mismatch(
                f"The loop gives the model {', '.join(kinds[0])}, but the data gives it "
                f"{', '.join(kinds[1])}, on which it fails. {PREPARE}"
            ) from error

    def _look_for_our_examples(self, call: Call) -> None:
        setting, data = self.loss.setting(), self.loss.data
        if setting.replacement or "stream" in setting.scheme or not call.rows:
            return
        given = candidates.holds_ours(data, [call.inputs], call.rows)
        held = given or candidates.holds_ours(data, call.variables, call.rows)
        self.findings.from_data = held if given is not None else None
        if held and given is False:
            self.findings.notes.append(
                "The loop changes its inputs, as augmentation does, but the data's own are "
                "measured. To include that change, pass it as prepare=."
            )

    def _require_alike(self, theirs: Any, ours: Sequence[Any]) -> None:
        for tensor, *known in zip(tensors(theirs), *map(tensors, ours), strict=False):
            shuffled = self.loss.shuffled and known[0].shape[:1] == (self.groups[0].size,)
            if how := inputs.difference(tensor, known, shuffled):
                raise Mismatch(f"The values in the loop's first batch have {how}. {PREPARE}")

    # Where the loop's own batch is found

    def _fit_on(self, batch: Any, streams: Any = None) -> Fit | None:
        try:
            self.trials.append(self.replay.trial(batch, streams=streams))
        except Exception:  # The guess was no batch at all.
            return None
        fit = Fit.of(self.last.loss, self.gradient, self.trials[-1])
        if not (fit.holds(self.tolerance) and self._fed_alike(self.trials[-1])):
            return None
        if self.first:
            self._require_alike(batch, [group.data for group in self.groups])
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
        tried, device = len(self.trials), self.weights[0].device
        fit = self._fit_on(told.batch, told.streams)
        *_, on_host, on_device = stream_states(device)
        for trial in () if fit else self.trials[tried:]:
            if told.after == (*told.before[:-2], on_host, on_device):
                repeated = self.replay.trial(told.batch, again=True, streams=told.streams)
                if math.isclose(repeated.loss, trial.loss, rel_tol=1e-5):
                    self._refuse(Fit.of(self.last.loss, self.gradient, trial), trial)
        return fit

    def _fit_on_our_copy(self) -> Fit | None:
        """If the loop's inputs are examples as they stand, we know its targets and must agree."""
        reach = 1 if self.loss.together else LOOKUP  # Reading more may need all ranks.
        batch, tried = candidates.among(self.loss.data, self.last, reach), len(self.trials)
        if batch is None:
            return None
        fit = self._fit_on(batch)
        for trial in () if fit else self.trials[tried:]:
            outputs = ([t for c in calls for t in c.outputs] for calls in (trial.calls, self.calls))
            redrawn = self.replay.trial(batch, again=True).loss
            if same_outputs(*outputs) and math.isclose(redrawn, trial.loss, rel_tol=1e-5):
                self._refuse(Fit.of(self.last.loss, self.gradient, trial), trial)
        return fit

    def _refuse(self, fit: Fit, trial: Trial) -> None:
        if math.isclose(fit.loss_factor, self._share, rel_tol=1e-5):
            self.findings.factor = self._share * self._times
            self._doubt_hooks(fit.layer)
        elif math.isfinite(fit.distance):
            scale = self.replay.scale
            raise Mismatch(
                f"On the loop's own batch, loss_fn gives {trial.loss / scale:.6g} where the loop "
                f"descends {self.last.loss / scale:.6g}, and no constant factor explains it: the "
                f"gradients of {self._name(fit.layer)} differ by {fit.distance:.1%}. So the loop "
                f"has another loss term, or prepares its batches (prepare=). {WHOLE_LOSS}"
            )

    def _settle(self, fit: Fit) -> None:
        factor = rounded(fit.factor * self._times, max(1e-4, 2 * fit.distance))
        expected = self._share * self._times
        if len(self.portions) > 1 and 1 / 3 < factor / expected < 3 and self._varies(fit):
            factor = expected  # The loop weighs its batches, as by their numbers of tokens.
        self.findings.factor = factor

    def _varies(self, fit: Fit) -> bool:
        """Whether the batch before the last had another factor on its loss."""
        if math.isclose(fit.factor, self._share, rel_tol=1e-3):
            return False
        earlier, factors = self.portions[-2], []
        self.replay.calls = earlier.calls
        guesses = candidates.from_variables(earlier, self.groups[0], self.size, self.by_rows)
        for batch in (*guesses, candidates.among(self.loss.data, earlier, 1)):
            with suppress(Exception):  # The guess was no batch at all.
                factors.append(earlier.loss / self.replay.trial(batch).loss)
        close = (math.isclose(f, fit.loss_factor, rel_tol=self.tolerance / 4) for f in factors)
        return bool(factors) and not any(close)

    # Where it is not

    def _require_no_other_term(self) -> None:
        seen = self.calls and all(call.outputs for call in self.calls)
        if not seen or (through := self.replay.through_outputs()) is None:
            return
        distance, layer = worst_layer(self.gradient, through)
        if distance < self.tolerance:
            return
        if torch_private.hook_count(self.weights[layer]) > 1:
            self._doubt_hooks(layer)
        elif not norm(self.replay.trial(self.groups[0].data, detached=True).gradient):
            raise Mismatch(
                f"{distance:.0%} of the loop's gradient in {self._name(layer)} comes from a term "
                f"that loss_fn lacks, such as a penalty on the weights. {WHOLE_LOSS}"
            )

    def _doubt_arguments(self) -> None:
        """The same tensors gave other outputs, and the model was given other plain values."""
        for trial in self.trials if len(self.calls) == 1 else ():
            if len(trial.calls) == 1 and trial.calls[0].digest == self.calls[0].digest:
                (ours,), (theirs,) = trial.calls, self.calls
                if theirs.options != ours.options and not same_outputs(
                    ours.outputs, theirs.outputs
                ):
                    self.findings.doubt = (
                        f"The loop gives the model other arguments ({theirs.options or 'none'}) "
                        "than the measurements do. Pass forward=, which calls it as the loop does."
                    )

    def _compare_sizes(self, batches: int) -> None:
        self.findings.notes.append(
            "The loop's first batch could not be repeated exactly, as under mixup, so only the "
            "sizes of its loss and gradient were compared with loss_fn's."
        )
        ours = [self.replay.trial(group.data) for group in self.groups[:GRADIENT_BATCHES]]
        *others, targets = tensors(self.groups[0].data)
        with suppress(Exception):  # Mixed or noisy targets take the loss towards wrong ones'.
            wrong = with_tensors(self.groups[0].data, [*others, targets.roll(1, 0)])
            ours.append(self.replay.trial(wrong))
        theirs = Trial(self.last.loss / self._share, [g / self._share for g in self.gradient], [])
        factor = sizes.factor(theirs, ours, self.trials)
        if factor and 1 / sizes.MARGIN < factor / batches < sizes.MARGIN:  # It never divides.
            self.findings.factor = self._share * self._times * batches
        elif factor:
            raise Mismatch(
                f"In its first step the loop's loss and gradient are about {factor:.2g} times "
                "loss_fn's. If it descends a multiple of the loss, call "
                f"tracker.scale_loss(factor) before the first step. {PREPARE}"
            )
        elif odd := sizes.odd_layer(theirs, ours, self.trials):
            raise Mismatch(
                f"In its first step the loop's gradient in {self._name(odd[0])} is {odd[1]:.2g} "
                f"times that of the data's batches, so its inputs or its loss differ. {PREPARE}"
            )

    def _doubt_hooks(self, layer: int) -> None:
        self.findings.doubt = (
            f"A hook, such as a mask, changes the gradient of {self._name(layer)}."
        )

    def _name(self, layer: int) -> str:
        return list(self.replay.weights)[layer]
