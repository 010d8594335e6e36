"""Compares the loss at the model's outputs, where rounding or noise blurs the weights' gradient.

In a deep network, TF32's rounding alone can move a layer's gradient by a half. Compiled dropout
draws other masks than ours. But loss_fn can still be given the very outputs that the loop got.
"""

import math
from dataclasses import replace
from typing import Any

from sgd_dynamics.tracker.loop_check.evidence import Evidence
from sgd_dynamics.tracker.loop_check.findings import WHOLE_LOSS, Mismatch
from sgd_dynamics.tracker.loop_check.gradients import Fit, norm
from sgd_dynamics.tracker.loop_check.replay import Trial, as_layer


def fit(step: Evidence, batch: Any, trial: Trial) -> Fit | None:
    """For a `trial` on this batch whose gradient is not the loop's."""
    if not (step.is_blurred(trial) and (found := _on_outputs(step, batch, trial))):
        return None
    # A penalty on the weights shows only in the loss's value, so that must agree closely.
    agrees = math.isclose(found.factor, found.loss_factor, rel_tol=step.tolerance / 10)
    return found if agrees and found.holds(step.tolerance) else None


def refuse(step: Evidence, batch: Any, trial: Trial) -> None:
    """Raise if the slopes differ, on a batch that is certainly the loop's."""
    _require_our_slopes(step, batch, _on_outputs(step, batch, trial))


def _require_our_slopes(step: Evidence, batch: Any, found: Fit | None) -> None:
    # An output may feed another, or the loss may read more of the model than its outputs.
    single = all(len(call.cotangents) == 1 for call in step.calls)
    if not (found and single and step.tolerance < found.distance < math.inf):
        return
    if not norm(step.replay.trial(batch, detached=True).gradient):
        raise Mismatch(
            f"On the loop's own outputs and targets, the slopes of its loss and of loss_fn differ "
            f"by {found.distance:.1%}. So the loop has another loss term, or changes its targets "
            f"(prepare=). {WHOLE_LOSS}"
        )


def judge_unrepeated(step: Evidence, batch: Any, trial: Trial) -> None:
    """For a certain batch whose loss is another each time, as under a model's own generator."""
    if not (found := _on_outputs(step, batch, trial)):
        return
    once, twice = (step.replay.trial(batch, again=again, held=True) for again in (False, True))
    if not math.isclose(once.loss, twice.loss, rel_tol=1e-5):  # The loss itself is random.
        return
    _require_our_slopes(step, batch, found)
    count = len(step.portions)
    expected = step.share, step.share * count, step.measured_share, 1 / count, 1.0
    if any(math.isclose(found.loss_factor, one, rel_tol=step.tolerance) for one in expected):
        return
    if math.isfinite(found.loss_factor) and not norm(step.replay.trial(batch, True).gradient):
        step.findings.doubt = (
            f"On the loop's own outputs and targets, its loss is {found.loss_factor:.3g} times "
            "loss_fn's. Pass the loop's own loss, with every term."
        )


def _on_outputs(step: Evidence, batch: Any, trial: Trial) -> Fit | None:
    """None unless the `trial` gave the model the loop's inputs."""
    ours, theirs = (
        [(call.digest, [t.shape for t in call.outputs]) for call in calls]
        for calls in (trial.calls, step.calls)
    )
    if not theirs or ours != theirs:
        return None
    held = step.replay.trial(batch, held=True)
    pairs = [
        (as_layer(call.cotangents[index]), as_layer(slope))
        for call, own in zip(step.calls, held.calls, strict=True)
        for index, slope in own.cotangents.items()
        if index in call.cotangents
    ]
    if not pairs:
        return None
    given, slopes = map(list, zip(*pairs, strict=True))
    return replace(Fit.of(step.last.loss, given, Trial(held.loss, slopes, [])), blurred=True)
