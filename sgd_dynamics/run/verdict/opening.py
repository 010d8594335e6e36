"""The verdict's first lines: the regime, what happened, whether that is normal, and what to try."""

from sgd_dynamics.run.history import ORDER, SCOPE, Spike
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.losses import peak
from sgd_dynamics.run.verdict.regime import FAR_PAST, NEAR, RATIO, regime, share_of_limit
from sgd_dynamics.run.verdict.spikes import (
    cause,
    examples,
    leap_of_rate,
    serious_spike,
    spike_in_brief,
    worst_spike,
)
from sgd_dynamics.run.verdict.troubles import doubts
from sgd_dynamics.stability.events import CRITERIA, EDGES
from sgd_dynamics.stability.readings import readings

MOST_LINES = 5
SLOW = 0.9  # A loss that ends above this share of its start has hardly fallen.
_NO_HEADROOM = (
    "Being under the limit does not mean that a higher learning rate is safe: only a run at that "
    "rate can tell."
)
_DROP_LAST = "pass drop_last=True to the loader, to leave out an epoch's short last batch"
_AVOID_LEAP = "avoid the leap in the learning rate's schedule"
_ORDER_FIRST = "Fix the data's order before you change anything else."


def opening(judged: Judgement) -> list[str]:
    """At most five lines. Whatever has no room here is among the details."""
    caution = doubts(judged)
    if len(caution) > 1:
        caution = [f"{caution[0]} ({len(caution) - 1} more under Details.)"]
    lines = [f"CAUTION: {doubt}" for doubt in caution]
    if max(judged.at) == 0:
        return [*lines, f"Only the start was measured. {_start(judged)}".rstrip()]
    if not (lines or judged.diverged):
        lines = [note for note in judged.run.notes if note.startswith(SCOPE)][:1]
    line, at_edge, _ = regime(judged)
    at_edge = at_edge and not judged.diverged
    # A reader who stops at the first line must learn what needs help, and its cause comes first.
    lines += [judged.run.alerts[ORDER]] if judged.badly_mixed else []
    if judged.diverged:
        state, (story, advice) = [_blow_up(judged)], _before_blow_up(judged)
    else:
        state, (story, advice) = [line], _course(judged, at_edge)
    if judged.collapsed:
        state, advice = [_collapse(judged)], _after_collapse(judged)
    elif not judged.badly_mixed:  # Such an order brings many spikes, at any time.
        if spike := serious_spike(judged, at_edge):
            state.insert(int(judged.diverged), spike_in_brief(judged, spike, "SPIKE"))
        elif spike := worst_spike(judged):
            state.append(spike_in_brief(judged, spike, "A brief spike"))
    lines = [*lines, *state][: MOST_LINES - 1]
    # A poor order can cause any of this at a rate that trains well on shuffled data.
    return [*lines, f"{story} {_ORDER_FIRST if judged.badly_mixed else advice}".strip()]


def _start(judged: Judgement) -> str:
    ratio = judged.lately(RATIO)
    return f"There {share_of_limit(judged, ratio)}." if ratio else ""


def _trigger(judged: Judgement) -> str:
    why = judged.onset and cause(judged, judged.onset)
    return f", {why}" if why else ""


def _short_batch_first(judged: Judgement, advice: str) -> str:
    """The `advice` for a wrecked run, after a cure that costs less."""
    short = judged.onset and judged.short_batch_before(judged.onset)
    return _drop_last_first(advice) if short else advice


def _drop_last_first(advice: str) -> str:
    return f"First {_DROP_LAST}. If that is not enough, {advice[0].lower()}{advice[1:]}"


def _after_collapse(judged: Judgement) -> str:
    if judged.onset and leap_of_rate(judged.onset):
        return f"Go back to a checkpoint before the surge, and {_AVOID_LEAP}."
    return _short_batch_first(
        judged, "Start again with a tenth of the learning rate, and cut it again if this recurs."
    )


def _collapse(judged: Judgement) -> str:
    when = f"by {judged.when(judged.surge or 0)}"
    if onset := judged.onset:
        when = f"at {judged.when(onset.step)}{_trigger(judged)}"
    dead = " Sharpness is now far under its limit: large steps may have left neurons dead."
    return (
        f"COLLAPSED: the loss surged {when}, and ends no lower than it began.{dead * judged.flat}"
    )


def _blow_up(judged: Judgement) -> str:
    losses, end = judged.run.readings("probe/loss"), judged.end
    course, word = "had blown up", "by"
    if judged.overflow:
        course = "was no longer a finite number"
        word, end = judged.overflow
    elif judged.run.diverged:
        course = f"had grown from {losses[0]} to {losses[-1]}"
    began = ""
    if (surge := judged.surge) is not None:
        surge = min(surge, end)
        known = [*judged.at, *judged.run.series("steps/loss")[0]]
        calm = max((step for step in known if step < surge), default=0)
        began = f" The climb began between steps {calm:,} and {surge:,}."
    if onset := judged.onset:
        began = f" The climb began at step {onset.step:,}{_trigger(judged)}."
    return f"DIVERGED: {word} {judged.when(end)} the loss {course}.{began}"


def _before_blow_up(judged: Judgement) -> tuple[str, str]:
    """What was measured on the way, and what to try."""
    ratios = judged.ratios_before_blow_up
    over = [one for one in ratios if one.value > 1]
    story = "".join(
        f"At step {one.step:,}, {share_of_limit(judged, one)}." for one in over[:1] or ratios[-1:]
    )
    if judged.onset and leap_of_rate(judged.onset):
        return story, "Check the schedule, and keep the learning rate from rising so far."
    if (onset := judged.onset) and onset.lr_peak > onset.lr_before:
        advice = f"Keep the learning rate well below {onset.lr_peak:.2g}, its value then."
    elif over:
        limit = judged.at[over[0].step].get("lr", 0) / over[0].value
        # An adaptive optimizer's sharpness moves with its state, and any does in a blow-up.
        known = judged.setting.update != "adaptive" and over[0].step == min(judged.at) and limit > 0
        advice = (
            f"Try a learning rate below {limit:.2g}." if known else "Try a lower learning rate."
        )
    else:
        story = story and f"{story} Sharpness may have passed the limit later."
        advice = (
            "Try a lower learning rate, such as a tenth; if that does not help, look for a bad "
            "batch or an overflow."
        )
    return story, _short_batch_first(judged, advice)


def _course(judged: Judgement, at_edge: bool) -> tuple[str, str]:
    """What the loss did, and whether that is normal or what to try."""
    losses = judged.run.readings("probe/loss")
    calm = bool(judged.lately(RATIO)) and not (at_edge or judged.spikes or judged.run.doubts)
    if len(losses) < 2:
        return "The loss was not measured twice.", _NO_HEADROOM if calm else ""
    first, last = losses[0], losses[-1]
    course = f"from {first} to {last} in {last.step - first.step:,} step{'s' * (last.step > 1)}"
    cure = _cure(judged, at_edge, calm)
    top = None if judged.spikes and not judged.collapsed else peak(judged.run)
    height = top and f"{top} by step {top.step:,}"
    went = {-1: "fell", 0: "did not clearly fall: it went", 1: "rose"}[judged.trend]
    fell = f"The loss {'went' if judged.collapsed and judged.trend < 0 else went} {course}"
    if (level := judged.thrown_up) and not (judged.collapsed or judged.unrecovered):
        rest = examples(judged.setting.short_batch or 0)
        thrown = f"{fell}. The last step, on only {rest}, raised the loss from about {level}."
        return thrown, f"To prevent that, {_DROP_LAST}."
    if judged.collapsed or judged.trend >= 0:
        return f"{fell}{f', and had reached {height}' * bool(top)}.", cure
    if best := judged.setback:
        return f"{fell}, but was lower around step {best.step:,} ({best}).", cure
    if top:
        return f"{fell}, but only after rising to {height}.", cure
    if judged.unrecovered or judged.badly_mixed:
        return f"{fell}.", cure
    if serious := serious_spike(judged, at_edge):
        return f"{fell}.", _avoid(judged, serious)
    if not at_edge and (since := judged.stalled):
        advice = "Compare a longer run, and one at a lower learning rate."
        advice = _drop_last_first(advice) if judged.setting.short_batch else advice
        return f"{fell}, but little since step {since:,}.", advice
    if calm and last.value > SLOW * first.value > 0:
        advice = f"If you expected more, train for longer or try another rate. {_NO_HEADROOM}"
        return f"{fell}, so by less than a tenth.", advice
    ratio = judged.lately(RATIO)
    if at_edge and ratio and ratio.value >= FAR_PAST and not judged.bounded_steps:
        return f"{fell}.", "Few runs stay this far past the limit, so a lower rate is safer."
    if at_edge:
        normal = "Brief spikes are normal at the edge, and need" if judged.spikes else ""
        normal = normal or "Training at or near the edge is normal, and needs"
        return f"{fell}.", f"{normal} no action while the loss falls."
    if judged.spikes:
        return f"{fell}.", "No spike lasted long, so training can go on."
    return f"{fell}.", f"Nothing here needs action. {_NO_HEADROOM}" if calm else ""


def _cure(judged: Judgement, at_edge: bool, calm: bool) -> str:
    """Advice for a loss that did not simply fall."""
    spike = worst_spike(judged)
    if spike and spike.recovered is None:
        return _avoid(judged, spike)
    if spike:
        return f"To prevent another spike, {_prevention(judged, spike)}."
    if at_edge:
        return "Try a lower learning rate."
    if advice := _past_instability(judged):
        return advice
    if judged.trend == 0 and not judged.setback:
        both = "Compare runs at a tenth of the learning rate and at ten times it."
        return f"No measured instability explains that. {both}" if calm else ""
    return "Training may have been unstable between measurements. Try a lower learning rate."


def _avoid(judged: Judgement, spike: Spike) -> str:
    if spike.recovered is not None:
        return f"Training can go on. To prevent another spike, {_prevention(judged, spike)}."
    return f"Go back to a checkpoint before the spike, and {_prevention(judged, spike)}."


def _prevention(judged: Judgement, spike: Spike) -> str:
    before = [one for one in readings(judged.sound, RATIO) if one.step < spike.step]
    lower = "try a lower learning rate"
    if leap_of_rate(spike):
        return _AVOID_LEAP
    if judged.short_batch_before(spike):
        return f"{_DROP_LAST}, or else {lower}"
    if before and before[-1].value < NEAR:
        return f"look for a bad batch near step {spike.step:,}, or {lower}"
    return lower


def _past_instability(judged: Judgement) -> str | None:
    """Advice for a run that is under its limits now, but was measured beyond one."""
    for event in EDGES:
        found = readings(judged.sound, CRITERIA[event][0])
        over = [one for one in found if one.value - 2 * one.stderr > 1]
        if over and judged.status[event] != "not applicable":
            share = share_of_limit(judged, over[0], event)
            return f"At step {over[0].step:,}, {share}. Try a lower learning rate."
    return None
