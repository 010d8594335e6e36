"""Spikes in words: when, how large, what the rate and sharpness did, and whether they passed."""

import math
from collections.abc import Iterator

from sgd_dynamics.run.history import LEAP, Spike
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.stability.readings import rounded

MOST_LISTED = 5
MILD, HUGE = 2.0, 10.0  # times the level before
BRIEF = 50  # steps


def spike_in_brief(judged: Judgement, spike: Spike, name: str) -> str:
    among = f", one of {len(judged.spikes):,}" if len(judged.spikes) > 1 else ""
    return f"{name} at {judged.when(spike.step)}{among}: {_story(judged, spike)}"


def serious_spike(judged: Judgement, at_edge: bool) -> Spike | None:
    """The worst of those that need attention: all but brief ones that are mild, or at an edge."""

    def usual(spike: Spike) -> bool:
        if at_edge:
            return spike.quantity != "loss" or spike.peak < HUGE * spike.before
        return spike.peak < MILD * spike.before and not leap_of_rate(spike)

    return next((one for one in _by_severity(judged) if not (is_brief(one) and usual(one))), None)


def is_brief(spike: Spike) -> bool:
    return spike.recovered is not None and spike.recovered - spike.step <= BRIEF


def worst_spike(judged: Judgement) -> Spike | None:
    return next(iter(_by_severity(judged)), None)


def leap_of_rate(spike: Spike) -> str | None:
    if not spike.lr_peak > LEAP * spike.lr_before:
        return None
    return f"the learning rate went from {spike.lr_before:.3g} to {spike.lr_peak:.3g}"


def cause(judged: Judgement, spike: Spike) -> str | None:
    if leap := leap_of_rate(spike):
        return f"as {leap}"
    if rest := judged.short_batch_before(spike):
        return f"just after an epoch's last batch, of only {examples(rest)}"
    return None


def examples(count: int) -> str:
    return f"{count:,} example{'s' * (count > 1)}"


def spikes_in_full(judged: Judgement) -> Iterator[str]:
    spikes = _by_severity(judged)
    ratios = judged.ratios()
    for spike in sorted(spikes[:MOST_LISTED], key=lambda spike: spike.step):
        before = [one for one in ratios if one.step < spike.step][-1:]
        after = [one for one in ratios if one.step >= spike.step][:1]
        around = " and ".join(f"{one} at step {one.step:,}" for one in before + after)
        sharpness = f" The ratio of sharpness to its limit was {around}." if around else ""
        yield f"Spike at step {spike.step:,}: {_story(judged, spike)}{sharpness}"
    if len(spikes) > MOST_LISTED:
        yield f"The run's `spikes` has all {len(spikes):,}."


def _size(spike: Spike) -> tuple[bool, float]:
    return spike.quantity == "loss", (spike.peak - spike.before) / (abs(spike.before) or 1)


def _by_severity(judged: Judgement) -> list[Spike]:
    return sorted(judged.spikes, key=lambda one: (one.recovered is None, _size(one)), reverse=True)


def _story(judged: Judgement, spike: Spike) -> str:
    why = cause(judged, spike) or "with no leap in the learning rate"
    last = max(spike.step, *(row["step"] for row in judged.run.records + judged.run.watched[-1:]))
    end = f"The {spike.quantity} was still above its earlier level at step {last:,}."
    if spike.recovered is not None:
        end = f"The {spike.quantity} was back at its earlier level by step {spike.recovered:,}."
    size = f"from {rounded(spike.before)} to {rounded(spike.peak)}"
    whose = "the" if judged.setting.full_batch else "a batch's"
    return f"{whose} {spike.quantity} rose {size}, {why}.{limit_undercut(judged, spike)} {end}"


def limit_undercut(judged: Judgement, spike: Spike) -> str:
    """The limit falls as the rate rises, but a spike may flatten the loss before it is measured."""
    before = judged.ratio_before(spike.step)
    if not (leap_of_rate(spike) and before and (rate := judged.at[before.step].get("lr"))):
        return ""
    step, record = before.step, judged.at[before.step]
    sharpness = record.get("stability/sharpness", math.nan)
    limit = record.get("stability/threshold", math.nan) * rate / spike.lr_peak
    if not sharpness > limit > 0:
        return ""
    return (
        f" That cut the stability limit to {rounded(limit)}, below the sharpness measured earlier "
        f"({rounded(sharpness)} at step {step:,})."
    )
