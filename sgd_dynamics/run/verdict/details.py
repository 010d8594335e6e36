"""The verdict after its opening: a line for each main criterion, and the details."""

import math
from collections.abc import Iterator
from statistics import fmean

from sgd_dynamics.run.history import legible
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.regime import NEAR, RATIO
from sgd_dynamics.run.verdict.spikes import spikes_in_full
from sgd_dynamics.run.verdict.troubles import doubts, failures
from sgd_dynamics.stability import EVENTS
from sgd_dynamics.stability.events import CONFIRMED
from sgd_dynamics.stability.readings import plus_minus, reading, readings, rounded

_NAMES = EVENTS | {"proposition_8": "Shuffling steers training (Proposition 8)"}
_MEANINGS = {
    "edge_of_stability": "This is where sharpness rises to its limit and stays there.",
    "proposition_8": (
        "This is a paper's prediction of when shuffled batches lead training somewhere else than "
        "steps on all the data would."
    ),
    "break_even": "This is where sharpness and the batches' noise together reach the limit.",
    "stochastic_edge": "This is where each batch's own curvature reaches the limit.",
}
_OUTCOMES = {
    "running": "Still running, or cut off: last measured at",
    "finished": "Finished at",
    "diverged": "Diverged: last measured at",
    "interrupted": "Interrupted: last measured at",
    "failed": "Stopped by an error: last measured at",
}


def criteria(judged: Judgement) -> list[str]:
    return list(_events(judged, "edge_of_stability", "proposition_8"))


def details(judged: Judgement, opening: list[str]) -> list[str]:
    """Everything else, with whatever the `opening` had no room for."""
    left_over = [*doubts(judged), *failures(judged), *judged.run.alerts.values()]
    return [
        *_set_up(judged),
        *dict.fromkeys(line for line in left_over if not any(line in said for said in opening)),
        *_sharpness(judged),
        *_steps(judged),
        *spikes_in_full(judged),
        *_events(judged, *_others(judged)),
        *_first_event(judged),
        *_proposition_8(judged),
        *judged.run.notes,
    ]


def _others(judged: Judgement) -> list[str]:
    """What a blow-up has left open is of no interest."""
    left_open = (event for event in EVENTS if judged.status[event] == "undetermined")
    skipped = set(left_open) if judged.diverged else set()
    if judged.setting.full_batch:  # These are about the batches' noise.
        return []
    return [event for event in ("break_even", "stochastic_edge") if event not in skipped]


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
    yield "(n examples, b in a step, k steps in an epoch, learning rate η; ± is a standard error.)"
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


def _events(judged: Judgement, *events: str) -> Iterator[str]:
    for event in events:
        finding = judged.findings[event]
        found = f"{finding.status} ({finding.reason})"
        if finding.step is not None:
            found = _onset(judged, finding.step, finding.after)
        meaning = _MEANINGS[event]
        if event == "edge_of_stability" and judged.diverged:
            meaning = "Training can sit at this limit, but blows up well past it."
        if event == "proposition_8" and not (judged.diverged or judged.collapsed):
            meaning += " It is often met in healthy runs, and needs no action."
        if finding.status == "not applicable":
            continue
        if event == "proposition_8" and judged.badly_mixed:
            yield f"{_NAMES[event]}: not judged, since that paper assumes well shuffled data."
        else:
            yield f"{_NAMES[event]}: {found}. {meaning}"


def _onset(judged: Judgement, step: int, after: int | None) -> str:
    onset = "true from the start"
    if after is not None:
        onset = f"first met between steps {after:,} and {step:,}"
        if not judged.setting.full_batch:
            onset += f" (epochs {judged.epoch(after)} and {judged.epoch(step)})"
    if examples := judged.at[step].get(f"{CONFIRMED}examples"):
        onset += f", confirmed on {int(examples):,} examples"
    return onset


def _first_event(judged: Judgement) -> Iterator[str]:
    seen = {event: step for event, step in judged.events.items() if step is not None}
    if judged.setting.full_batch:
        return
    if len(set(seen.values())) > 1 and (earliest := min(seen.values())) != min(judged.at):
        first = [_NAMES[event] for event, step in seen.items() if step == earliest]
        tie = ", between the same two measurements" if len(first) > 1 else ""
        yield f"First: {', '.join(first)}{tie}."


def _sharpness(judged: Judgement) -> Iterator[str]:
    name = "Preconditioned sharpness" if judged.setting.update == "adaptive" else "Sharpness"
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
    over = any(ratio > 1 for ratio in judged.run.series("stability/ratio")[1])
    if over and "Muon" in judged.setting.optimizer:
        yield "Muon's steps have a bounded size, so it can train well far past its limit."


def _steps(judged: Judgement) -> Iterator[str]:
    """What was watched between measurements."""
    probes = judged.run.step_probes()
    if probes and not legible(probes[-1]):
        yield f"Whether steps overshoot varied too much to read at step {probes[-1].step:,}."
    elif probes:
        usual = not judged.setting.full_batch and abs(probes[-1].value - 1) < 0.5
        why = " Batches' noise often keeps that near 1." * usual
        yield (
            f"Around step {probes[-1].step:,}, steps were {probes[-1]} times the length at which "
            f"they would no longer lower the loss.{why}"
        )
    rows = [row for row in judged.run.watched or judged.run.records if "steps/clipped" in row]
    if any(row["steps/clipped"] for row in rows):
        counts = [row.get("steps/count", 1) for row in rows]
        share = fmean([row["steps/clipped"] for row in rows], counts)
        amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
        yield f"Gradient clipping acted at {amount} of the steps, and the limits allow for it."


def _proposition_8(judged: Judgement) -> Iterator[str]:
    if judged.status["proposition_8"] == "not applicable" or judged.badly_mixed:
        return
    if judged.setting.update == "momentum":
        yield "With momentum β, Proposition 8 is an extrapolation: it uses η/(1 − β) for η."
    if (step := judged.events["proposition_8"]) is None:
        return
    record = judged.at[step]
    prefix = f"{CONFIRMED if f'{CONFIRMED}prop8/ratio' in record else ''}prop8/"
    if locality := reading(record, f"{prefix}locality"):
        holds = "holds" if locality.value <= 0.1 else "is doubtful"
        yield (
            "Proposition 8 assumes that the weights move little in an epoch. At step "
            f"{step:,} that {holds if locality.value < 1 else 'fails'}: η × k × the gradient's "
            f"norm is {locality}, and should be far below 1."
        )
    later = [r for at, r in judged.at.items() if at >= step and "prop8/ratio" in r]
    paper, exact = (
        sum(r.get(f"prop8/log_ratio_{kernel}", math.nan) > 0 for r in later)
        for kernel in ("paper", "exact")
    )
    yield (
        "Its conclusion is that shuffling then moves the weights further than the gradient does. "
        f"That was so in {exact:,} of the {len(later):,} measurements from there on, and in "
        f"{paper:,} by the paper's approximate kernel."
    )
