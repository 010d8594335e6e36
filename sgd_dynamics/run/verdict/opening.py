"""The verdict's first lines: the regime, what happened, whether that is normal, and what to try."""

import re

from sgd_dynamics.run.history import ORDER, REDEFINED, SCOPE
from sgd_dynamics.run.verdict.course import PASSED, course, prevention
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.regime import RATIO, regime, share_of_limit
from sgd_dynamics.run.verdict.spikes import (
    serious_spike,
    spike_in_brief,
    worst_spike,
)
from sgd_dynamics.run.verdict.troubles import doubts
from sgd_dynamics.run.verdict.wrecks import after_collapse, before_blow_up, blow_up, collapse

MOST_LINES = 5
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
        scopes = (note for note in judged.run.notes if note.startswith(SCOPE))
        lines = sorted(scopes, key=lambda note: note.startswith(REDEFINED))[:1]
    line, at_edge, _ = regime(judged)
    at_edge = at_edge and not judged.diverged
    # A reader who stops at the first line must learn what needs help, and its cause comes first.
    lines += [judged.run.alerts[ORDER]] if judged.badly_mixed else []
    if judged.diverged:
        state, (story, advice) = [blow_up(judged)], before_blow_up(judged)
    else:
        state, (story, advice) = [line], course(judged, at_edge)
    if judged.collapsed:
        state, advice = [collapse(judged)], after_collapse(judged)
    elif not judged.badly_mixed:  # Such an order brings many spikes, at any time.
        if spike := serious_spike(judged, at_edge):
            told = spike_in_brief(judged, spike, "SPIKE")
            if advice == PASSED:
                told += " Nothing needs doing about it now."
                advice += f" Optional: to prevent another, {prevention(judged, spike)}."
            elif what := judged.run.changed:
                told += f" If that is not because {what} changed, {prevention(judged, spike)}."
            else:
                told += f" To prevent another spike, {prevention(judged, spike)}."
            state.insert(int(judged.diverged), told)
        elif spike := worst_spike(judged):
            state.append(spike_in_brief(judged, spike, "A brief spike"))
    lines = [*lines, *state][: MOST_LINES - 1]
    # A poor order can cause any of this at a rate that trains well on shuffled data.
    return [*lines, f"{story} {_ORDER_FIRST if judged.badly_mixed else advice}".strip()]


def headline(lines: list[str]) -> str:
    """The words with which each finding of an opening begins, as a title."""
    findings = (line for line in lines[:-1] or lines if not line.startswith(SCOPE))
    names = "; ".join(re.split(r"[:,.]| at step", line)[0] for line in findings)
    return names.replace("CAUTION", "CAUTION (see the verdict)")


def _start(judged: Judgement) -> str:
    ratio = judged.lately(RATIO)
    return f"There {share_of_limit(judged, ratio)}." if ratio else ""
