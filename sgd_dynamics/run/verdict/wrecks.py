"""A collapse or a divergence in words, and what to try."""

from sgd_dynamics.run.verdict.course import AVOID_LEAP, DROP_LAST
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.regime import share_of_limit
from sgd_dynamics.run.verdict.spikes import cause, leap_of_rate


def _trigger(judged: Judgement) -> str:
    why = judged.onset and cause(judged, judged.onset)
    return f", {why}" if why else ""


def _short_batch_first(judged: Judgement, advice: str) -> str:
    """The `advice` for a wrecked run, after a cure that costs less."""
    if judged.onset and judged.short_batch_before(judged.onset):
        return f"First {DROP_LAST}. If that is not enough, {advice[0].lower()}{advice[1:]}"
    return advice


def after_collapse(judged: Judgement) -> str:
    if judged.onset and leap_of_rate(judged.onset):
        return f"Go back to a checkpoint before the surge, or start again, and {AVOID_LEAP}."
    return _short_batch_first(
        judged, "Start again with a tenth of the learning rate, and cut it again if this recurs."
    )


def collapse(judged: Judgement) -> str:
    when = f"by {judged.when(judged.surge or 0)}"
    if onset := judged.onset:
        when = f"at {judged.when(onset.step)}{_trigger(judged)}"
    dead = " Sharpness is now far under its limit: large steps may have left neurons dead."
    return (
        f"COLLAPSED: the loss surged {when}, and ends no lower than it began.{dead * judged.flat}"
    )


def blow_up(judged: Judgement) -> str:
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


def before_blow_up(judged: Judgement) -> tuple[str, str]:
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
