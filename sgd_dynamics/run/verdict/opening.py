"""The verdict's first lines: the regime, what happened, whether that is normal, and what to try."""

import math

from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.spikes import spike_in_brief
from sgd_dynamics.run.verdict.troubles import doubts
from sgd_dynamics.stability.events import CRITERIA, EVENTS
from sgd_dynamics.stability.readings import Reading, reading, readings

MOST_LINES = 5
RATIO = "stability/ratio"
ORDER = "order"
NOISY = ("break_even", "stochastic_edge")
# A ratio between these is at the edge.
NEAR, FAR_PAST = 0.85, 1.5
# A loss that has given back this share of its fall is not simply falling.
RELAPSE = 0.25
# Nor is one that rose to this multiple of its start on the way.
SURGE = 1.5
_NO_HEADROOM = "A low ratio to the limit is not headroom: sharpness adapts to the learning rate."


def opening(judged: Judgement) -> list[str]:
    """At most five lines. Whatever has no room here is among the details."""
    caution = doubts(judged)
    if len(caution) > 1:
        caution = [f"{caution[0]} ({len(caution) - 1} more under Details.)"]
    lines = [f"CAUTION: {doubt}" for doubt in caution]
    if max(judged.at) == 0:
        return [*lines, f"Only the start was measured. {_start(judged)}".rstrip()]
    spike, alerts = list(spike_in_brief(judged)), list(judged.run.alerts.values())
    happened = [*spike, *alerts]
    state, last = _divergence(judged) if judged.diverged else _course(judged, bool(happened))
    happened = happened[: MOST_LINES - len(lines) - len(state) - 1]
    # A reader who stops at the first line must not take away "Stable" from a run that needs help.
    urgent = [*(spike if _unrecovered(judged) else ()), judged.run.alerts.get(ORDER)]
    before = [line for line in happened if line in urgent and not judged.diverged]
    return [*lines, *before, *state, *(line for line in happened if line not in before), last]


def _unrecovered(judged: Judgement) -> bool:
    return any(spike.recovered is None for spike in judged.run.spikes)


def _start(judged: Judgement) -> str:
    ratio = judged.lately(RATIO)
    return f"There {_share(judged, ratio)}." if ratio else ""


def _share(judged: Judgement, ratio: Reading) -> str:
    seen = "as the optimizer sees it" if judged.setting.update == "adaptive" else "of the loss"
    return (
        f"sharpness (the steepest curvature {seen}) was {ratio} times the limit "
        "for this learning rate"
    )


def _divergence(judged: Judgement) -> tuple[list[str], str]:
    losses, end = judged.run.readings("probe/loss"), max(judged.at)
    if not math.isfinite(judged.at[end].get("probe/loss", 0)):
        finite = [step for step, one in judged.at.items() if reading(one, "probe/loss")]
        end = min(step for step in judged.at if step > max(finite, default=-1))
        course = "was no longer a finite number"
    elif judged.run.diverged:
        course = f"had grown from {losses[0]} to {losses[-1]}"
    else:
        course = "had blown up"
    lines = [f"DIVERGED: by {judged.when(end)} the loss {course}."]
    ratios = [one for one in readings(judged.sound, RATIO) if one.step < end]
    if over := [one for one in ratios if one.value > 1]:
        lines.append(f"At step {over[0].step:,}, {_share(judged, over[0])}.")
        return lines, "Try a lower learning rate, or a warm-up to it."
    if ratios:
        lines.append(f"At step {ratios[-1].step:,}, {_share(judged, ratios[-1])}.")
    return lines, (
        "No measurement before that was over the limit. Try a lower learning rate; if that does "
        "not help, look for a bad batch or an overflow."
    )


def _course(judged: Judgement, eventful: bool) -> tuple[list[str], str]:
    regime, at_edge = _regime(judged)
    losses = judged.run.readings("probe/loss")
    calm = bool(judged.lately(RATIO)) and not (at_edge or eventful)
    headroom = f" {_NO_HEADROOM}" if calm else ""
    if len(losses) < 2:
        return [regime], f"The loss was not measured twice.{headroom}"
    first, last = losses[0], losses[-1]
    margin = 2 * math.hypot(first.stderr, last.stderr) or 0.01 * abs(first.value)
    course = f"from {first} to {last} in {last.step - first.step:,} step{'s' * (last.step > 1)}"
    advice = "Try a lower learning rate." if at_edge else ""
    if calm:
        advice = _past_instability(judged) or "No measured instability explains that."
    if _unrecovered(judged):
        advice = "Go back to a checkpoint before the spike, and try a lower learning rate."
    margin = margin if math.isfinite(margin) else 0
    if not last.value < first.value - margin:
        rose = last.value > first.value + margin
        went = "rose" if rose else "did not clearly fall: it went"
        return [regime], f"The loss {went} {course}. {advice}".rstrip()
    lowest = min(losses, key=lambda one: one.value)
    highest = max(losses, key=lambda one: one.value)
    if highest.value > SURGE * first.value > 0:
        course += f", but only after rising to {highest} at step {highest.step:,}"
        normal = advice
    elif last.value - lowest.value > RELAPSE * (first.value - lowest.value):
        normal = f"But it was lower at step {lowest.step:,} ({lowest}). {advice}"
    elif _unrecovered(judged):
        normal = advice
    elif at_edge:
        normal = "The edge is normal, and needs no action while the loss falls."
    else:
        normal = f"Nothing here needs action.{headroom}" if calm else ""
    return [regime], f"The loss fell {course}. {normal}".rstrip()


def _past_instability(judged: Judgement) -> str | None:
    """Advice for a run that is under its limits now, but was measured beyond one."""
    for event in ("edge_of_stability", *NOISY):
        found = readings(judged.sound, CRITERIA[event][0])
        over = [one for one in found if one.value - 2 * one.stderr > 1]
        if over and judged.status[event] != "not applicable":
            return (
                f"At step {over[0].step:,} the ratio for the {EVENTS[event].lower()} was "
                f"{over[0]}, and its edge is 1. Try a lower learning rate."
            )
    return None


def _regime(judged: Judgement) -> tuple[str, bool]:
    """Where the run stands at its end, and whether that is at an edge or past it."""
    ratio, since = judged.lately(RATIO), judged.events["edge_of_stability"]
    if ratio is None:
        finding = judged.findings["edge_of_stability"]
        return f"Stability was not judged: {finding.reason}.", False
    steps = [one.step for one in judged.latest(RATIO)]
    share = f"at step {ratio.step:,}, {_share(judged, ratio)}."
    if len(steps) > 1:
        span = f"steps {steps[0]:,} to {steps[-1]:,}"
        share = f"{_share(judged, ratio)} (the median of three measurements, {span})."
    if since is not None and ratio.value >= NEAR:
        place = "At the edge of stability" if ratio.value < FAR_PAST else "Past the edge"
        return f"{place}, reached {_since(judged, since)}: {share}", True
    for event in NOISY:
        noisy, step = judged.lately(CRITERIA[event][0]), judged.events[event]
        if step is not None and noisy and noisy.value >= NEAR:
            return (
                f"At the edge that the batches' noise sets, reached {_since(judged, step)}: {share}"
            ), True
    if ratio.value + 2 * ratio.stderr >= CRITERIA["edge_of_stability"][1] or ratio.value >= NEAR:
        return f"Possibly at the edge of stability, but not shown to stay there: {share}", True
    for event in ("edge_of_stability", *NOISY):
        key, level = CRITERIA[event]
        last = readings(judged.sound, key)[-1:]
        if judged.status[event] != "not applicable" and last and last[0].value >= level:
            return (
                f"Possibly reaching an edge: the ratio for the {EVENTS[event].lower()} ended at "
                f"{last[0]}, and its edge is 1. Measure for longer to tell."
            ), True
    edges = [judged.events[event] for event in ("edge_of_stability", *NOISY)]
    if (since := min((step for step in edges if step is not None), default=None)) is not None:
        return f"Stable now, after reaching an edge {_since(judged, since)}: {share}", False
    return f"Stable: {share}", False


def _since(judged: Judgement, step: int) -> str:
    return "at the start" if step == min(judged.at) else f"by {judged.when(step)}"
