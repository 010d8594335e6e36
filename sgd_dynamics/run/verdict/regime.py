"""Where a run stands at its end: under its limits, at an edge, or past it."""

import math
from typing import NamedTuple

from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.losses import is_stuck
from sgd_dynamics.run.verdict.spikes import serious_spike
from sgd_dynamics.stability.events import CRITERIA, EDGES
from sgd_dynamics.stability.readings import Reading, rounded

SHARPNESS, RATIO = "edge_of_stability", "stability/ratio"
# A ratio is near the edge from the first of these, and at it between the other two.
NEAR, AT, FAR_PAST = 0.85, 0.9, 1.5
MOVED = 0.1  # A last ratio this far from the median is given too.
ENOUGH = 20  # Evenly spread measurements that show an edge which lasts for a fifth of the run.
_QUANTITIES = {
    SHARPNESS: "sharpness was",
    "break_even": "sharpness and the batches' noise together were",
    "stochastic_edge": "the curvature of single batches was",
}


class Regime(NamedTuple):
    """A line, whether the run is near an edge or beyond, and which of `EDGES` the line is about."""

    line: str
    at_edge: bool
    edge: str = SHARPNESS


def regime(judged: Judgement) -> Regime:
    """An edge is named as reached only if its event was seen, so the criteria's lines agree."""
    if (ratio := judged.lately(RATIO)) is None:
        return Regime(f"Stability was not judged: {judged.findings[SHARPNESS].reason}.", False)
    near, share = ratio.value >= NEAR, _measured(judged, SHARPNESS)
    if ailment := _ailment(judged, near):
        return Regime(f"{ailment}. {share[0].upper()}{share[1:]}", near)
    seen = {edge: step for edge in EDGES if (step := judged.events[edge]) is not None}
    for edge, step in seen.items():
        if (now := judged.lately(CRITERIA[edge][0])) and now.value >= AT:
            place = f"{'Past' if ratio.value >= FAR_PAST else 'At'} {_name(edge)}"
            since = "at the start" if step == min(judged.at) else f"by {judged.when(step)}"
            line = f"{place}, reached {since}: {_measured(judged, edge)}"
            if now.value < CRITERIA[edge][1]:
                line += f" Once reached, the edge counts as held down to {AT:g}."
            return Regime(line, True, edge)
    for edge in EDGES:
        last = judged.ratios(edge)[-1:]
        possible = edge in seen or judged.status[edge] == "undetermined"
        if possible and last and last[0].value >= CRITERIA[edge][1]:
            place = "past" if last[0].value >= FAR_PAST else "at"
            share = f"at step {last[0].step:,}, {share_of_limit(judged, last[0], edge)}."
            return Regime(
                f"Possibly {place} {_name(edge)}: {share} {_how_to_tell(judged)}", True, edge
            )
    for edge, step in seen.items():
        place = "Just under the edge" if near else "Stable"
        return Regime(f"{place} now: {share} {_stay(judged, edge, step)}", near, edge)
    if near:
        return Regime(f"Near the edge of stability: {share}", True)
    otherwise = " otherwise" * bool(serious_spike(judged, at_edge=False))
    return Regime(f"Stable{otherwise}: {share}", False)


def _ailment(judged: Judgement, near: bool) -> str | None:
    """What is wrong with the run. That comes before its sharpness, even `near` the edge."""
    reasons = {
        "Not healthy: the data is badly mixed": judged.badly_mixed,
        "Not healthy: the loss is still far above its level before the spike": judged.damaged,
        "Not healthy: the loss ends above its start": judged.trend > 0,
        "A setback: the loss ends well above its lowest level": judged.setback,
        "Stalled: the loss has stopped falling, at over half its start": near
        and is_stuck(judged.run),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def last_at(judged: Judgement, edge: str) -> int:
    """The last measured step at an edge whose event was seen."""
    steps = [one.step for one in judged.ratios(edge) if one.value >= AT]
    return max([judged.events[edge] or 0, *steps])


def _stay(judged: Judgement, edge: str, first: int) -> str:
    """A past stay at an edge, with its range if it strayed."""
    last = last_at(judged, edge)
    values = [one.value for one in judged.ratios(edge) if first <= one.step <= last]
    place = "at the limit"
    if not all(NEAR <= value < FAR_PAST for value in values):
        place = f"between {rounded(min(values))} and {rounded(max(values))} times the limit"
    return f"From step {first:,} to step {last:,}, {_QUANTITIES[edge]} {place}."


def share_of_limit(judged: Judgement, ratio: Reading, event: str = SHARPNESS) -> str:
    seen = "as the optimizer sees it" if judged.setting.update == "adaptive" else "of the loss"
    defined = f"sharpness (the steepest curvature {seen}) was"
    quantity = defined if event == SHARPNESS else _QUANTITIES[event]
    return f"{quantity} {ratio} times the limit for this learning rate"


def _name(edge: str) -> str:
    return "the edge of stability" + " once the batches' noise is counted" * (edge != SHARPNESS)


def _measured(judged: Judgement, edge: str) -> str:
    """The present ratio of `edge`, and where it comes from."""
    key = CRITERIA[edge][0]
    latest, ratio = judged.latest(key), judged.lately(key)
    assert ratio is not None
    share = share_of_limit(judged, ratio, edge)
    alone = ""
    if edge != SHARPNESS:
        alone = f" Sharpness alone (the steepest curvature of the loss) was {judged.lately(RATIO)}"
        alone += " times the limit."
    if len(latest) == 1:
        return f"at step {ratio.step:,}, {share}.{alone}"
    span = f"steps {latest[0].step:,} to {latest[-1].step:,}"
    if abs(latest[-1].value - ratio.value) > MOVED:
        span += f"; the last was {latest[-1]}"
    return f"{share} (the median of three measurements, {span}).{alone}"


def _how_to_tell(judged: Judgement) -> str:
    steps = sorted(judged.at)
    gap = max(1, (steps[-1] - steps[0]) // ENOUGH)
    gap -= gap % 10 ** int(math.log10(gap))
    if len(steps) > ENOUGH and steps[-1] - steps[-3] <= 4 * gap:
        return "To see whether the run stays there, train for longer."
    return f"To see whether the run stays there, measure more often: pass every={gap}."
