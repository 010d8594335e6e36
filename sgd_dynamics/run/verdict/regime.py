"""Where a run stands at its end: under its limits, at an edge, or past it."""

import math

from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.spikes import serious_spike
from sgd_dynamics.stability.events import CRITERIA, EDGES
from sgd_dynamics.stability.readings import Reading, readings

RATIO = "stability/ratio"
# A ratio between these is at the edge.
NEAR, LEFT, FAR_PAST = 0.85, 0.9, 1.5
MOVED = 0.1  # A last ratio this far from the median is given too.
ENOUGH = 20  # Evenly spread measurements that show an edge which lasts for a fifth of the run.
_QUANTITIES = {
    "break_even": "sharpness and the batches' noise together were",
    "stochastic_edge": "the curvature of single batches was",
}


def regime(judged: Judgement) -> tuple[str, bool]:
    """One line, and whether the run is at an edge or past it."""
    ratio, since = judged.lately(RATIO), judged.events["edge_of_stability"]
    if ratio is None:
        finding = judged.findings["edge_of_stability"]
        return f"Stability was not judged: {finding.reason}.", False
    latest = judged.latest(RATIO)
    share = f"at step {ratio.step:,}, {share_of_limit(judged, ratio)}."
    if len(latest) > 1:
        span = f"steps {latest[0].step:,} to {latest[-1].step:,}"
        if abs(latest[-1].value - ratio.value) > MOVED:
            span += f"; the last was {latest[-1]}"
        share = f"{share_of_limit(judged, ratio)} (the median of three measurements, {span})."
    if since is not None and ratio.value >= NEAR:
        place = "At the edge of stability" if ratio.value < FAR_PAST else "Past the edge"
        if latest[-1].value + 2 * latest[-1].stderr < LEFT and ratio.value < FAR_PAST:
            place = "Now just under the edge of stability"
            place = place if ratio.value < LEFT else "At the edge of stability until lately"
        return f"{place}, reached {_since(judged, since)}: {share}", True
    for event in _QUANTITIES:
        noisy, step = judged.lately(CRITERIA[event][0]), judged.events[event]
        if step is not None and noisy and noisy.value >= NEAR:
            return (
                f"At the edge that the batches' noise sets, reached {_since(judged, step)}: {share}"
            ), True
    if ratio.value + 2 * ratio.stderr >= CRITERIA["edge_of_stability"][1]:
        return f"Possibly at the edge of stability: {share}{_how_to_tell(judged)}", True
    for event in EDGES:
        key, level = CRITERIA[event]
        last = readings(judged.sound, key)[-1:]
        if judged.status[event] != "not applicable" and last and last[0].value >= level:
            edge = "that the batches' noise sets" if event in _QUANTITIES else "of stability"
            return (
                f"Possibly reaching the edge {edge}: at step {last[0].step:,}, "
                f"{share_of_limit(judged, last[0], event)}.{_how_to_tell(judged)}"
            ), True
    if ratio.value >= NEAR:
        return f"Just under the edge of stability: {share}", True
    if _in_trouble(judged):
        return f"Not healthy, though now under the stability limit: {share}", False
    edges = [judged.events[event] for event in EDGES]
    if (since := min((step for step in edges if step is not None), default=None)) is not None:
        return f"Stable now, after reaching an edge {_since(judged, since)}: {share}", False
    return f"Stable{' otherwise' * bool(serious_spike(judged, at_edge=False))}: {share}", False


def share_of_limit(judged: Judgement, ratio: Reading, event: str = "edge_of_stability") -> str:
    seen = "as the optimizer sees it" if judged.setting.update == "adaptive" else "of the loss"
    quantity = _QUANTITIES.get(event, f"sharpness (the steepest curvature {seen}) was")
    return f"{quantity} {ratio} times the limit for this learning rate"


def _in_trouble(judged: Judgement) -> bool:
    return judged.unrecovered or judged.badly_mixed or judged.trend > 0


def _how_to_tell(judged: Judgement) -> str:
    if _in_trouble(judged):  # That is the more urgent matter.
        return ""
    steps = sorted(judged.at)
    gap = max(1, (steps[-1] - steps[0]) // ENOUGH)
    gap -= gap % 10 ** int(math.log10(gap))
    if len(steps) > ENOUGH and steps[-1] - steps[-3] <= 4 * gap:
        return " To see whether it stays there, train for longer."
    return f" To see whether it stays there, measure more often: pass every={gap}."


def _since(judged: Judgement, step: int) -> str:
    return "at the start" if step == min(judged.at) else f"by {judged.when(step)}"
