"""The published criteria in words: a line each for the two main ones, and details for the rest."""

import math
from collections.abc import Iterator

from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.regime import AT, FAR_PAST, NEAR, RATIO, SHARPNESS, last_at, regime
from sgd_dynamics.run.verdict.spikes import leap_of_rate, limit_undercut
from sgd_dynamics.stability import EVENTS
from sgd_dynamics.stability.events import CONFIRMED, CRITERIA
from sgd_dynamics.stability.readings import reading

_MEANINGS = {
    "edge_of_stability": "The term means that sharpness rises to its limit and stays there.",
    "break_even": "The term means that sharpness and the batches' noise together reach the limit.",
    "stochastic_edge": "The term means that each batch's own curvature reaches the limit.",
}
_HOW_FAR = (
    f"Swings to {FAR_PAST:g} times the limit are common at the edge. Worry if sharpness stays "
    "above that, or if the loss rises."
)
_DRIFT = (
    "Proposition 8 (research; needs no action): shuffled batches make the weights drift from the "
    "path of full-batch training. Its condition for that drift to outweigh the gradient"
)
_NEUTRAL = "That is neither good nor bad."
_ANSWERS = {
    "not seen": f"was not met. {_NEUTRAL} Well-mixed data matters either way.",
    "undetermined": "could not be judged.",
}
# The weights move little in an epoch up to this c‖g‖.
_LITTLE = 0.1
# Measurements that would show the way to a blow-up.
_ENOUGH = 8


def criteria(judged: Judgement) -> list[str]:
    """A line for the edge of stability and one for Proposition 8, where they apply."""
    lines = {"edge_of_stability": _edge, "proposition_8": _proposition_8}
    return [line(judged) for event, line in lines.items() if _applies(judged, event)]


def criteria_in_full(judged: Judgement) -> Iterator[str]:
    """The criteria that are about the batches' noise. A blow-up leaves them open."""
    if judged.setting.full_batch:
        return
    for event in ("break_even", "stochastic_edge"):
        if _applies(judged, event) and (judged.events[event] is not None or not judged.wrecked):
            yield f"{EVENTS[event]}: {_found(judged, event)}. {_MEANINGS[event]}"
    seen = {event: step for event, step in judged.events.items() if step is not None}
    if obstacle(judged):
        seen.pop("proposition_8", None)
    if len(set(seen.values())) > 1 and (earliest := min(seen.values())) != min(judged.at):
        first = [EVENTS[event] for event, step in seen.items() if step == earliest]
        tie = ", between the same two measurements" if len(first) > 1 else ""
        yield f"Met first: {', '.join(first)}{tie}."
    if _applies(judged, "proposition_8") and not obstacle(judged):
        yield "For readers of Beneventano's paper on shuffling:"
        yield from (f"  {line}" for line in _in_the_paper(judged))


def _applies(judged: Judgement, event: str) -> bool:
    return judged.status[event] != "not applicable"


def _found(judged: Judgement, event: str) -> str:
    finding = judged.findings[event]
    if finding.step is None:
        if not finding.touched:
            return f"{finding.status} ({finding.reason})"
        level = CRITERIA[event][1]
        counts = f"; any value from {level:g} up counts, even far past the edge" * (level < 1)
        return f"met, but not three times in a row ({finding.reason}{counts})"
    onset = "met from the start"
    if finding.after is not None:
        key, level = CRITERIA[event]
        ratios = (reading(one, CONFIRMED + key) or reading(one, key) for one in judged.sound)
        met = [one.step for one in ratios if one and one.value >= level]
        onset = "first met"
        if met and met[0] <= finding.after:
            onset = f"met in passing at step {met[0]:,}, then three times in a row from a point"
        onset += f" between steps {finding.after:,} and {finding.step:,}"
        if not judged.setting.full_batch:
            onset += f" (epochs {judged.epoch(finding.after)} and {judged.epoch(finding.step)})"
    if examples := judged.at[finding.step].get(f"{CONFIRMED}examples"):
        onset += f", confirmed on {int(examples):,} examples"
    return onset


def _edge(judged: Judgement) -> str:
    finding, found = judged.findings[SHARPNESS], _found(judged, SHARPNESS)
    if judged.wrecked:
        words = f"{found}. Training can sit at this limit of sharpness, but this run did not last."
        first = [one for one in judged.ratios_before_blow_up if one.step <= (finding.step or 0)]
        if finding.step is None or any(one.value >= FAR_PAST for one in first):
            words = _edge_before_blow_up(judged)
        return f"{EVENTS[SHARPNESS]}: {words}"
    meaning = _MEANINGS[SHARPNESS]
    if finding.status == "not seen" and not finding.touched:
        found = "not reached when measured"
        if any(limit_undercut(judged, spike) for spike in judged.spikes):
            found = "probably crossed when the learning rate leapt, but no measurement caught it"
        found += f" ({finding.reason})"
    elif finding.step is not None and (ratio := judged.lately(RATIO)):
        last = last_at(judged, SHARPNESS)
        between = (one for one in judged.ratios() if finding.step < one.step < last)
        if (dip := min(between, key=lambda one: one.value, default=None)) and dip.value < NEAR:
            found += f", with a dip to {dip} times the limit at step {dip.step:,}"
        if ratio.value >= AT and not judged.bounded_steps:
            meaning = _HOW_FAR
        elif ratio.value < AT and last < judged.latest(RATIO)[-1].step:
            found += f", and left after step {last:,}"
    if regime(judged).edge != SHARPNESS:
        meaning = "This line counts sharpness alone, without the batches' noise."
    return f"{EVENTS[SHARPNESS]}: {found}. {meaning}"


def _edge_before_blow_up(judged: Judgement) -> str:
    if over := [one for one in judged.ratios_before_blow_up if one.value > 1]:
        return (
            f"exceeded at step {over[0].step:,}. Training can sit at the limit of sharpness, but "
            "well above it each step overshoots further than the last."
        )
    if any(map(leap_of_rate, judged.run.spikes)):
        return "not seen before the learning rate leapt, but a higher rate has a lower limit."
    end = judged.surge or judged.end
    last = max((one.step for one in judged.ratios() if one.step < end), default=None)
    if last is None:
        return "not measured before the loss blew up."
    if end - last == 1:
        return "not reached before the loss blew up, so look for a bad batch or an overflow."
    return (
        f"not measured between step {last:,} and the blow-up. To see whether sharpness passed its "
        f"limit there, repeat the first {end:,} steps with every={max(1, (end - last) // _ENOUGH)}."
    )


def obstacle(judged: Judgement) -> str | None:
    """Why Proposition 8 says nothing of this run."""
    if judged.badly_mixed:
        return "to badly mixed data"
    return "to a run that blew up" if judged.wrecked else None


def _proposition_8(judged: Judgement) -> str:
    if why := obstacle(judged):
        return f"Proposition 8 (research on shuffling) does not apply {why}."
    if (step := judged.events["proposition_8"]) is None:
        if judged.findings["proposition_8"].touched:
            return f"{_DRIFT} was met only in passing. {_NEUTRAL}"
        return f"{_DRIFT} {_ANSWERS[judged.status['proposition_8']]}"
    since = "from the start" if step == min(judged.at) else f"by {judged.when(step)}"
    return f"{_DRIFT} was met {since}. {_NEUTRAL}"


def _in_the_paper(judged: Judgement) -> Iterator[str]:
    """The inequality, its hypothesis, and its conclusion under both kernels."""
    step = judged.events["proposition_8"]
    yield f"{EVENTS['proposition_8']}: {_found(judged, 'proposition_8')}."
    if judged.setting.update == "momentum":
        yield "With momentum, Proposition 8 is an extrapolation: it uses η/(1 − momentum) for η."
    if step is None:
        return
    record = judged.at[step]
    prefix = f"{CONFIRMED if f'{CONFIRMED}prop8/ratio' in record else ''}prop8/"
    if pace := reading(record, f"{prefix}locality"):
        covered = "the proof covers this run"
        if pace.value > _LITTLE:
            covered = f"the proof {'may' if pace.value < 1 else 'does'} not cover this run"
            covered += ", which is common and no fault of the run"
        yield (
            "The proof is for weights that move far less than 1 in an epoch. At step "
            f"{step:,} their pace was {pace} an epoch, so {covered}."
        )
    later = [r for at, r in judged.at.items() if at >= step and "prop8/ratio" in r]
    paper, exact = (
        sum(r.get(f"prop8/log_ratio_{kernel}", math.nan) > 0 for r in later)
        for kernel in ("paper", "exact")
    )
    yield (
        "The prediction is that shuffling then moves the weights further than the gradient does. "
        f"That was so in {exact:,} of {len(later):,} measurements by the exact formula, and in "
        f"{paper:,} by the paper's simpler one."
    )
