"""The details that end the verdict."""

import math
from collections.abc import Iterator
from statistics import fmean

from sgd_dynamics.run.verdict.criteria import criteria_in_full
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.regime import NEAR, RATIO
from sgd_dynamics.run.verdict.spikes import spikes_in_full
from sgd_dynamics.run.verdict.troubles import doubts, failures
from sgd_dynamics.stability.readings import plus_minus, reading, readings, rounded

NO_IMPROVEMENT = "Once the loss has surged, a lower curvature is no sign of improvement."
_SCHEMES = {
    "incremental": "the stored order, unshuffled",
    "random-reshuffle": "a new shuffle each epoch",
    "single-shuffle": "one shuffle for all epochs",
}
_OUTCOMES = {
    "running": "Still running, or cut off: last measured at",
    "finished": "Finished at",
    "diverged": "Last measured, after diverging, at",
    "interrupted": "Interrupted: last measured at",
    "failed": "Stopped by an error: last measured at",
}


def details(judged: Judgement, opening: list[str]) -> list[str]:
    """Everything else, with whatever the `opening` had no room for."""
    left_over = [*doubts(judged), *failures(judged), *judged.run.alerts.values()]
    return [
        *_set_up(judged),
        *dict.fromkeys(line for line in left_over if not any(line in said for said in opening)),
        *_sharpness(judged),
        *_clipping(judged),
        *spikes_in_full(judged),
        *criteria_in_full(judged),
        *(note for note in judged.run.notes if note not in opening),
    ]


def _set_up(judged: Judgement) -> Iterator[str]:
    setting, count, seconds = judged.setting, len(judged.at), judged.run.seconds
    low, high = judged.run.rates()
    rate = f"η = {low:.4g}" if low == high else f"η between {low:.3g} and {high:.3g}"
    if math.isnan(low):
        rate = "η unknown"
    momentum = " with momentum" if setting.update == "momentum" else ""
    yield (
        f"n = {setting.n}, b = {setting.batch_size}, k = {setting.steps_per_epoch}, "
        f"{setting.scheme}; {setting.optimizer}{momentum}, {rate}."
    )
    scheme = f"{setting.scheme} is {order}; " if (order := _SCHEMES.get(setting.scheme)) else ""
    yield (
        f"(n examples, b in a step, k steps in an epoch, learning rate η; {scheme}± is a standard "
        "error.)"
    )
    yield (
        f"{_OUTCOMES[judged.outcome]} {judged.when(max(judged.at))}; "
        f"{count:,} measurement{'s' * (count != 1)} on {_measured(judged)}."
    )
    if seconds.get("total"):
        yield f"Measuring took {seconds.get('measuring', 0) / seconds['total']:.0%} of the time."
    if not setting.uniform:
        yield (
            "The order is not a uniform shuffle, so criteria that assume one are left out. "
            "sgd_dynamics.audit_order tells how well it mixes."
        )


def _measured(judged: Judgement) -> str:
    """The examples behind the measurements. A small data set is taken whole, with no sampling."""
    setting = judged.setting
    whole = "all examples"
    if setting.examples < setting.n:
        whole = f"a fixed subset of {setting.examples:,} examples"
    # Where the loss is not finite, nothing records how it was sampled.
    sound = [record for record in judged.at.values() if reading(record, "probe/loss")]
    drawn = sum("probe/examples" in record for record in sound)
    if not drawn:
        return whole
    return "a fresh sample each" if drawn == len(sound) else f"fresh samples or {whole}"


def _sharpness(judged: Judgement) -> Iterator[str]:
    name = "Preconditioned sharpness" if judged.setting.update == "adaptive" else "Sharpness"
    if name == "Sharpness" and judged.run.series("stability/left_out")[0]:
        name = "Sharpness, weighted by each group's rate over η,"
    if judged.sharpness_key == "hessian/lambda_1":
        name = "The Hessian's top eigenvalue"
    values = readings(judged.run.records, judged.sharpness_key)
    if (plateau := judged.plateau) and plateau.high < 2 * plateau.sharpness + 2 * plateau.stderr:
        low, high = (rounded(end, plateau.stderr) for end in (plateau.low, plateau.high))
        line = (
            f"{name} levelled off from {judged.when(plateau.start)}, at "
            f"{plus_minus(plateau.sharpness, plateau.stderr)} (range {low} to {high})."
        )
        if plateau.ratio is not None:
            ratio = f"{plus_minus(plateau.ratio, plateau.ratio_stderr)} times the limit"
            if plateau.first_ratio:
                ratio += f" at the end, and was {plateau.first_ratio} before the limit moved"
            line += f" That is {ratio}."
        yield line
    elif len(values) == 1:
        yield f"{name} was {values[0]} at step {values[0].step:,}."
    elif values:
        peak = max(values, key=lambda one: one.value)
        course = f"went from {values[0]} to {values[-1]}"
        if peak not in (values[0], values[-1]):
            course += f", with a peak of {peak} at step {peak.step:,}"
        at_edge = (lately := judged.lately(RATIO)) is not None and lately.value >= NEAR
        yield f"{name} {course}{'' if at_edge else '; no plateau was seen'}."
    if judged.wrecked and len(values) > 1:
        yield NO_IMPROVEMENT
    over = any(ratio > 1 for ratio in judged.run.series("stability/ratio")[1])
    if over and judged.bounded_steps:
        yield "Muon's steps have a bounded size, so it can train well far past its limit."


def _clipping(judged: Judgement) -> Iterator[str]:
    rows = [row for row in judged.run.watched or judged.run.records if "steps/clipped" in row]
    if any(row["steps/clipped"] for row in rows):
        counts = [row.get("steps/count", 1) for row in rows]
        share = fmean([row["steps/clipped"] for row in rows], counts)
        amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
        yield f"Gradient clipping acted at {amount} of the steps, and the limits allow for it."
