"""What the loss did in a run that survived, and whether that is normal or what to try."""

from sgd_dynamics.run.history import Spike
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.losses import of_batches, peak, stalled
from sgd_dynamics.run.verdict.regime import FAR_PAST, NEAR, RATIO, share_of_limit
from sgd_dynamics.run.verdict.spikes import examples, leap_of_rate, serious_spike
from sgd_dynamics.stability.events import EDGES
from sgd_dynamics.stability.readings import Reading

SLOW = 0.9  # A loss that ends above this share of its start has hardly fallen.
_NO_HEADROOM = (
    "Being under the limit does not mean that a higher learning rate is safe: only a run at that "
    "rate can tell."
)
DROP_LAST = "pass drop_last=True to the loader, to leave out an epoch's short last batch"
AVOID_LEAP = "avoid the leap in the learning rate's schedule"
PASSED = "The spike has passed, so training can go on."
_TRAIN_ON = "If the loss is falling again, training for longer may also make up for the spike."
_HARD_EXAMPLES = (
    "A few hard examples can do that. If the data has none, training may have been unstable "
    "between measurements: try a lower learning rate."
)
_NORMAL_AT_EDGE = (
    "Training at or near the edge is normal, as are bumps in the loss there. It needs no action "
    "while the loss falls overall."
)


def course(judged: Judgement, at_edge: bool) -> tuple[str, str]:
    """What the loss did, and whether that is normal or what to try."""
    losses = judged.run.readings("probe/loss")
    calm = bool(judged.lately(RATIO)) and not (at_edge or judged.spikes or judged.run.doubts)
    if len(losses) < 2:
        return "The loss was not measured twice.", _NO_HEADROOM if calm else ""
    first, last = losses[0], losses[-1]
    span = f"from {first} to {last} in {last.step - first.step:,} step{'s' * (last.step > 1)}"
    if not (judged.run.comparable or judged.collapsed):
        why = (
            f"{what} changed"
            if (what := judged.run.changed)
            else "the loop's loss differed from it"
        )
        return (
            f"The measured loss went {span}, but {why}, so that does not show progress or harm.",
            "",
        )
    cure = _cure(judged, at_edge, calm)
    top = None if judged.spikes and not judged.collapsed else peak(judged.run)
    whose = "a batch's loss" if top and of_batches(judged.run, top) else "it"
    height = top and f"{whose} had reached {top} by step {top.step:,}"
    went = {-1: "fell", 0: "did not clearly fall: it went", 1: "rose"}[judged.trend]
    fell = f"The loss {'went' if judged.collapsed and judged.trend < 0 else went} {span}"
    if (level := judged.thrown_up) and not (judged.collapsed or judged.damaged):
        rest = examples(judged.setting.short_batch or 0)
        thrown = f"{fell}. The last step, on only {rest}, raised the loss from about {level}"
        also = " Also try a lower learning rate." * (at_edge and level.value > first.value / 2 > 0)
        return f"{thrown}{_whose_mean(judged, level)}.", f"To prevent that, {DROP_LAST}.{also}"
    if judged.collapsed or judged.trend >= 0:
        return f"{fell}{f', and {height}' * bool(top)}.", cure
    if best := judged.setback:
        lower = f"around step {best.step:,} ({best}{_whose_mean(judged, best)})"
        return f"{fell}, but was lower {lower}.", cure
    if top:
        alone = calm and judged.flat and of_batches(judged.run, top)
        return f"{fell}, but only after {height}.", _HARD_EXAMPLES if alone else cure
    if judged.unrecovered or judged.badly_mixed:
        return f"{fell}.", cure
    ratio = judged.lately(RATIO)
    if at_edge and ratio and ratio.value >= FAR_PAST and not judged.bounded_steps:
        return f"{fell}.", "Few runs stay this far past the limit, so a lower rate is safer."
    # Every all-clear comes after these two.
    if last.value > SLOW * first.value > 0:
        return f"{fell}, so by less than a tenth.", _after_stall(judged, at_edge, calm)
    if (since := stalled(judged.run)) is not None:
        if since == first.step:
            return f"{fell}, which is little.", _after_stall(judged, at_edge, calm)
        spike = serious_spike(judged, at_edge)
        if spike and spike.step > since and not at_edge:
            lost = f"{fell}, but little since step {since:,}, and the spike came in between."
            return lost, "If you expected more, train for longer."
        return f"{fell}, but little since step {since:,}.", _after_stall(judged, at_edge, calm)
    if serious_spike(judged, at_edge):
        return f"{fell}.", PASSED
    if at_edge:
        return f"{fell}.", _NORMAL_AT_EDGE
    if judged.spikes:
        return f"{fell}.", "No spike lasted long, so training can go on."
    return f"{fell}.", f"Nothing here needs action. {_NO_HEADROOM}" if calm else ""


def _after_stall(judged: Judgement, at_edge: bool, calm: bool) -> str:
    if not (at_edge or judged.overshooting):
        return f"If you expected more, train for longer or try another rate. {_NO_HEADROOM * calm}"
    advice = "If you expected more, try a lower learning rate."
    return f"{advice} Also {DROP_LAST}." if judged.setting.short_batch else advice


def _whose_mean(judged: Judgement, level: Reading) -> str:
    return ", a mean over batches" * of_batches(judged.run, level)


def _cure(judged: Judgement, at_edge: bool, calm: bool) -> str:
    """Advice for a loss that did not simply fall."""
    if judged.damaged:
        return "Go back to a checkpoint before the spike, or start again. " + _TRAIN_ON
    if judged.unrecovered:
        return "Train for longer to see whether the spike passes."
    if serious_spike(judged, at_edge):
        return ""  # Its own line gives the advice.
    if at_edge or judged.spikes:
        return "Try a lower learning rate."
    if advice := _past_instability(judged):
        return advice
    if judged.trend == 0 and not judged.setback:
        both = "Compare runs at a tenth of the learning rate and at ten times it."
        return f"No measured instability explains that. {both}" if calm else ""
    return "Training may have been unstable between measurements. Try a lower learning rate."


def prevention(judged: Judgement, spike: Spike) -> str:
    before = judged.ratio_before(spike.step)
    lower = "try a lower learning rate"
    if leap_of_rate(spike):
        return AVOID_LEAP
    if judged.short_batch_before(spike):
        return f"{DROP_LAST}, or else {lower}"
    if before and before.value < NEAR and not judged.setting.full_batch:
        return f"look for a bad batch near step {spike.step:,}, or {lower}"
    return lower


def _past_instability(judged: Judgement) -> str | None:
    """Advice for a run that is under its limits now, but was measured beyond one."""
    for event in EDGES:
        over = [one for one in judged.ratios(event) if one.value - 2 * one.stderr > 1]
        if over and judged.status[event] != "not applicable":
            share = share_of_limit(judged, over[0], event)
            return f"At step {over[0].step:,}, {share}. Try a lower learning rate."
    return None
