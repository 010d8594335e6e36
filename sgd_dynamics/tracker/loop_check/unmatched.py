"""What can still be told of a step whose gradient no guess at its batch has given."""

import math
from contextlib import suppress
from itertools import cycle
from typing import Any

from sgd_dynamics import torch_private
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors, with_tensors
from sgd_dynamics.objective.random_streams import seed_noise
from sgd_dynamics.tracker.frames import holds_a_generator, tensors_in
from sgd_dynamics.tracker.loop_check import inputs, sizes, words
from sgd_dynamics.tracker.loop_check.calls import Call, as_bytes
from sgd_dynamics.tracker.loop_check.census import DUE_ROWS, Look
from sgd_dynamics.tracker.loop_check.evidence import TOLERANCE, Evidence
from sgd_dynamics.tracker.loop_check.findings import PREPARE, WHOLE_LOSS, Mismatch
from sgd_dynamics.tracker.loop_check.gradients import norm, worst_layer
from sgd_dynamics.tracker.loop_check.replay import Trial, same_outputs
from sgd_dynamics.tracker.loop_check.targets import depend_on_the_batch

SUM_TOLERANCE = 1e-3
GRADIENT_BATCHES = 6  # So many of our batches show the range of losses and gradients.
DRAWS = 48  # The same where the model may have drawn a rare branch that we cannot repeat.


def examine(step: Evidence, our_calls: int, batches: int) -> None:
    """We call the model `our_calls` times for one batch, and the step took so many `batches`."""
    _require_no_other_calls(step, our_calls)
    _require_no_other_term(step)
    _doubt_arguments(step)
    if not (step.findings.doubt or depend_on_the_batch(step.loss.data.examples)):
        _doubt_loss(step, batches)
    step.findings.unrepeated, step.findings.random = True, not step.is_deterministic()
    due = sum(Look(*look).due for look in step.findings.looks)
    step.findings.altered = not step.findings.unchanged and bool(step.trials or due >= DUE_ROWS)
    if step.first:
        _compare_sizes(step, batches)
        if len(step.calls) > our_calls > 0 or not (step.calls or step.last.told):
            step.findings.notes.append(words.IN_PIECES if step.calls else words.UNSEEN)


def doubt_shapes(step: Evidence, ours: Call, matched: Any) -> None:
    """Unless the `matched` batch is of our shape, or the loop cuts off nothing but padding."""
    firsts = [tensors(call.inputs)[:1] for call in (step.calls[0], ours)]
    if not all(firsts) or firsts[0][0].shape[1:].numel() == firsts[1][0].shape[1:].numel():
        return
    (theirs,), (own,) = firsts
    shapes = {tuple(group.example_shapes()) for group in step.loss.groups}
    if len(shapes) > 1 or inputs.lacks_only_padding(theirs, own):
        return
    if matched is not None and tuple(Batch.of(matched).example_shapes()) in shapes:
        return
    difference = (
        f"The loop gives the model rows of shape {tuple(theirs.shape[1:])}, but the data's, which "
        f"are measured, have shape {tuple(own.shape[1:])}. To include that, pass it as prepare=."
    )
    if step.first:
        step.findings.notes.append(difference)
    elif not (step.drew or holds_a_generator()):  # A random crop only augments.
        step.findings.doubt = difference


def _require_no_other_term(step: Evidence) -> None:
    seen = step.calls and all(call.outputs for call in step.calls)
    if not seen or step.blur.gradient == math.inf:
        return
    if (through := step.replay.through_outputs(step.blur.outputs)) is None:
        if step.tolerance == TOLERANCE and step.replay.is_repeatable():
            step.findings.doubt = (
                "On the same inputs, the model gave the loop other outputs than it gives now. So "
                "the step's gradient is taken at other weights or settings, as in SAM."
            )
        return
    distance, layer = worst_layer(step.gradient, through)
    if distance < max(step.tolerance, step.blur.gradient):
        return
    if torch_private.hook_count(step.weights[layer]) > 1:
        step.doubt_hooks(layer)
    elif not step.replay.is_repeatable():  # Its state has moved on since the loop's call.
        return
    elif not norm(step.replay.trial(step.groups[0].data, detached=True).gradient):
        raise Mismatch(
            f"{distance:.0%} of the loop's gradient in {step.name(layer)} comes from a term "
            f"that loss_fn lacks, such as a penalty on the weights. {WHOLE_LOSS}"
        )


def _require_no_other_calls(step: Evidence, ours: int) -> None:
    """Accumulation calls the model from one place, and on pieces or on batches in turn."""
    calls = [call for call in step.calls if call.batch == step.calls[-1].batch]
    pieces = step.by_rows and sum(call.rows or 0 for call in calls) <= step.size
    in_turn = step.last.passes > 1 or step.loss.data.accumulate > 1
    theirs = max(len({call.site for call in step.calls}), len(calls) * (not in_turn))
    if 0 < ours < theirs and not pieces:
        raise Mismatch(
            f"For one batch the loop runs the model {theirs} times, and loss_fn with forward= "
            f"only {ours}. So it has another term, as for a second view or replayed examples. "
            + WHOLE_LOSS
        )


def _doubt_arguments(step: Evidence) -> None:
    """The same first input gave other outputs, and the model was given other things beside it."""
    for trial in step.trials if len(step.calls) == 1 else ():
        if len(trial.calls) != 1:
            continue
        (ours,), (theirs,) = trial.calls, step.calls
        own, given = (list(map(as_bytes, tensors(call.inputs))) for call in (ours, theirs))
        other = theirs.options != ours.options or len(own) != len(given)
        if other and own[:1] == given[:1] and not same_outputs(ours.outputs, theirs.outputs):
            named = f" ({theirs.options})" if theirs.options else ""
            step.findings.doubt = (
                f"The loop gives the model other arguments{named} than the measurements do. Pass "
                "forward=, which calls it as the loop does."
            )


def _doubt_loss(step: Evidence, batches: int) -> None:
    """Mixup only moves targets between rows, which most losses' slopes forget when summed."""
    if len(step.calls) != 1 or not step.by_rows or not (theirs := step.calls[0]).cotangents:
        return
    held = set(map(as_bytes, tensors_in(theirs.variables)))
    guesses = [
        (batch, trial.calls[0])
        for batch, trial in zip(step.tried, step.trials, strict=True)
        if len(trial.calls) == 1
        and same_outputs(trial.calls[0].outputs, theirs.outputs)
        and held.issuperset(map(as_bytes, tensors(batch)))
    ]
    if not guesses:
        return
    tolerance = SUM_TOLERANCE if step.tolerance == TOLERANCE else step.tolerance
    factors = step.share, step.share * batches, 1.0
    if any(_sums_agree(theirs, ours, f, tolerance) for _, ours in guesses for f in factors):
        return
    batch, ours = guesses[0]
    *others, targets = tensors(batch)
    with suppress(Exception):  # The last tensor may be no target.
        # Slopes of a few sizes, as an absolute error's, can sum alike by chance.
        orders = targets.roll(1, 0), targets.flip(0), targets.roll(len(targets) // 2, 0)
        moved = (step.replay.trial(with_tensors(batch, [*others, t]), again=True) for t in orders)
        if all(_sums_agree(one.calls[0], ours, 1, tolerance / 4) for one in moved):
            step.findings.doubt = (
                "On the loop's own inputs, its loss pulls the outputs elsewhere than loss_fn does, "
                "and mixup does not explain that. If the loop changes its targets, pass that as "
                "prepare=. Otherwise pass the loop's own loss."
            )


def _sums_agree(theirs: Call, ours: Call, factor: float, tolerance: float) -> bool:
    """Over the rows, the loss's slopes in each output."""
    if theirs.cotangents.keys() != ours.cotangents.keys():
        return False
    pairs = (
        (a.double(), factor * ours.cotangents[i].double()) for i, a in theirs.cotangents.items()
    )
    return all((a - b).sum(0).norm() <= tolerance * a.abs().sum(0).norm() for a, b in pairs)


def _compare_sizes(step: Evidence, batches: int) -> None:
    ours, count = [], GRADIENT_BATCHES if step.replay.is_repeatable() else DRAWS
    for draw, group in zip(range(count), cycle(step.groups)):
        seed_noise(draw, step.weights[0].device)  # The last trial left the streams at the loop's.
        ours.append(step.replay.trial(group.data))
    *others, targets = tensors(step.groups[0].data)
    with suppress(Exception):  # Mixed or noisy targets take the loss towards wrong ones'.
        wrong = with_tensors(step.groups[0].data, [*others, targets.roll(1, 0)])
        ours.append(step.replay.trial(wrong))
    theirs = Trial(step.last.loss / step.share, [g / step.share for g in step.gradient], [])
    factor = sizes.factor(theirs, ours, step.trials)
    if factor and 1 / sizes.MARGIN < factor / batches < sizes.MARGIN:  # It never divides.
        step.findings.factor = step.share * step.times * batches
    elif factor:
        raise Mismatch(
            f"In its first step the loop's loss and gradient are about {factor:.2g} times "
            "loss_fn's. If it descends a multiple of the loss, call "
            f"tracker.scale_loss(factor) before the first step. If it has another loss, pass "
            f"that. {PREPARE}"
        )
    elif odd := sizes.odd_layer(theirs, ours, step.trials):
        raise Mismatch(
            f"In its first step the loop's gradient in {step.name(odd[0])} is {odd[1]:.2g} "
            f"times that of the data's batches, so its inputs or its loss differ. {PREPARE}"
        )
