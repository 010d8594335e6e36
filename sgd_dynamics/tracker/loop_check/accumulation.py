"""A step over several batches: whether the one before the last was treated alike."""

import math
from contextlib import suppress

from sgd_dynamics.tracker.loop_check import candidates, words
from sgd_dynamics.tracker.loop_check.calls import Portion
from sgd_dynamics.tracker.loop_check.census import DUE_ROWS, Look
from sgd_dynamics.tracker.loop_check.evidence import TOLERANCE, Evidence
from sgd_dynamics.tracker.loop_check.findings import WHOLE_LOSS, Mismatch
from sgd_dynamics.tracker.loop_check.gradients import Fit

HARMLESS = 0.05  # of a step's weight


def doubt_earlier_outputs(step: Evidence) -> None:
    """The loop may set something on the model for each batch, and we see only the last."""
    calls = step.portions[-2].calls
    kept = calls and all(call.outputs for call in calls) and step.tolerance == TOLERANCE
    if not kept or (slack := step.blur.outputs) == math.inf:
        return
    step.replay.calls = calls
    if step.replay.through_outputs(slack) is None and step.replay.is_repeatable():
        step.findings.doubt = words.SWITCHED
    step.replay.calls = step.calls


def doubt_unequal_pieces(step: Evidence, fit: Fit) -> None:
    """A full batch is measured as a mean over examples, but the loop's may be one over pieces."""
    examples = step.loss.data.examples
    rows = [portion.calls[0].rows or 0 for portion in step.portions if portion.calls]
    if examples.given or not step.by_rows or sum(rows) != examples.population:
        return
    misplaced = sum(abs(1 / len(rows) - one / sum(rows)) for one in rows) / 2
    if misplaced > HARMLESS and not step.loss.is_sum:
        counted, own = fit.factor * len(rows), rows[-1] * len(rows) != sum(rows)
        if own and any(math.isclose(counted, whole, rel_tol=1e-3) for whole in (1, len(rows))):
            step.findings.doubt = words.UNEQUAL


def allow_for_earlier(step: Evidence, fit: Fit, factor: float) -> float:
    """The step's factor, given that the batch before the last may have another on its loss."""
    earlier, expected = step.portions[-2], step.share * step.times
    ways = {(p.site, *(call.site for call in p.calls)) for p in step.portions[-2:]}
    apart = len(ways) > 1 and len(step.portions) == 2
    if not apart and math.isclose(fit.factor, step.share, rel_tol=1e-3):
        return factor
    factors = _factors_on(step, earlier)
    alike = any(math.isclose(f, fit.loss_factor, rel_tol=step.tolerance / 4) for f in factors)
    totals = [(f + fit.loss_factor) * step.times / 2 for f in factors]
    weighed = any(math.isclose(total, expected, rel_tol=step.tolerance) for total in totals)
    counts = [Look(*look) for look in step.findings.looks]
    known = [bool(one.places) for one in counts if one.due >= DUE_ROWS]
    if apart and ((factors and not alike and not weighed) or len(set(known)) > 1):
        raise Mismatch(
            "A step has backward passes from two places in the loop, with other weights or on "
            f"other data, as for replayed examples. {WHOLE_LOSS}"
        )
    if factors and not alike and 1 / 3 < factor / expected < 3:
        return expected  # The loop weighs its batches, as by their numbers of tokens.
    return factor


def _factors_on(step: Evidence, portion: Portion) -> list[float]:
    """The loop's loss over ours, for each guess at that batch."""
    step.replay.calls, factors = portion.calls, []
    guesses = candidates.from_variables(portion, step.groups[0], step.size, step.by_rows)
    for batch in (*guesses, candidates.among(step.loss.data, portion, 1)):
        with suppress(Exception):  # The guess was no batch at all.
            factors.append(portion.loss / step.replay.trial(batch).loss)
    return factors
