"""The course of the loss: measured on the training set, and between that as the steps saw it."""

import math
from bisect import bisect
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import fmean, median, stdev

from sgd_dynamics.run.history import ORDER, SCOPE, SETTLED, SMALLER_SUM, History, Spike
from sgd_dynamics.stability.readings import Reading, readings

LOSS, MEAN, WORST = "probe/loss", "steps/loss", "steps/loss_max"
PARTS = 8  # The steps' losses are averaged over each of so many parts of the run.
# A setback is a loss of this many times the best, and above it by this share of the first.
SETBACK, NOTICEABLE = 1.4, 0.02
RELAPSE = 0.25  # So is one that has given back this share of its fall.
FALLING = 0.15  # A loss that lost this share in the run's second half is still falling.
SMALL = 0.1  # times the first loss
SURGE, BATCH_SURGE = 1.5, 3.0  # times the start, for a measurement and for a few steps' mean


def settled(run: History, spike: Spike) -> Spike:
    """The `spike`, as recovered if anything later was back near its level before."""
    level = spike.before + SETTLED * abs(spike.before)
    back = [one.step for kind in _since(run, spike) for one in kind if one.value <= level]
    return replace(spike, recovered=min(back)) if back and spike.recovered is None else spike


def still_far_above(run: History, spike: Spike) -> bool:
    """Whether the loss never came back from `spike`, and all that is newest shows it far above."""
    newest = [kind[-1].value - 2 * kind[-1].stderr for kind in _since(run, spike) if kind]
    far = bool(newest) and min(newest) - spike.before > (SETBACK - 1) * abs(spike.before)
    return far and spike.recovered is None and spike.quantity == "loss" and not run.changed


def _since(run: History, spike: Spike) -> list[list[Reading]]:
    """Its quantity as measured after `spike` began, and its means over windows that began later."""
    rows = [row for row in run.watched if row["step"] - row.get("steps/count", 1) >= spike.step]
    if spike.quantity != "loss":  # A measured gradient is not a batch's, and is far shorter.
        return [readings(rows, "steps/gradient_norm")]
    records = [record for record in run.records if record["step"] > spike.step]
    return [readings(records, LOSS), readings(rows, MEAN)]


def setback(run: History) -> Reading | None:
    """The lowest level that the loss had, if it ends far above that."""
    if len(losses := run.readings(LOSS)) < 2 or not run.comparable:
        return None
    first, last = losses[0], losses[-1]
    best = min(losses + _levels(run), key=lambda one: one.value + 2 * one.stderr)
    rise = last.value - best.value - 2 * math.hypot(last.stderr, best.stderr)
    far = best.value > 0 and rise > (SETBACK - 1) * best.value
    far = far or rise > RELAPSE * (first.value - best.value)
    return best if far and rise > NOTICEABLE * abs(first.value) else None


def stalled(run: History) -> int | None:
    """A step up to the run's middle since which the loss has fallen little, unless it is small."""
    losses, levels = run.readings(LOSS), _levels(run)
    *earlier, end = losses[:1] + levels if len(levels) > PARTS / 2 else losses
    end = max(end, losses[-1], key=lambda one: one.value - 2 * one.stderr)
    if 0 <= end.value < SMALL * losses[0].value:
        return None
    middle = min(earlier, key=lambda one: abs(one.step - losses[-1].step / 2))
    for one in earlier:
        little = max(FALLING * abs(one.value), math.hypot(one.stderr, end.stderr))
        if one.step <= middle.step and one.value - end.value < little:
            return one.step
    return None


def is_stuck(run: History) -> bool:
    """Whether the loss has stalled before it has halved."""
    losses = run.readings(LOSS)
    high = len(losses) > 1 and run.comparable and losses[-1].value > losses[0].value / 2 > 0
    return high and stalled(run) is not None


def thrown_up(run: History) -> Reading | None:
    """The loss before an epoch's short last batch, if the run ended on that at a far higher one."""
    losses, before = run.readings(LOSS), _means(run)[-2:]
    if not (losses and before and _follows_a_short_batch(run, losses[-1])):
        return None
    level, stderr = fmean(one.value for one in before), _scatter(_means(run)) / len(before) ** 0.5
    rise = losses[-1].value - 2 * math.hypot(losses[-1].stderr, stderr) - level
    far = rise > max((SETBACK - 1) * abs(level), NOTICEABLE * abs(losses[0].value))
    return Reading(before[-1].step, level, 0.0) if far else None


def peak(run: History) -> Reading | None:
    """The highest loss seen, if the run went far above both its start and its end."""
    losses = run.readings(LOSS)
    ends = max(losses[0].value, losses[-1].value)
    surged = any(one.value > SURGE * ends > 0 for one in losses)
    surged = surged or any(one.value > BATCH_SURGE * ends > 0 for one in _means(run))
    return max(losses + run.readings(WORST), key=lambda one: one.value) if surged else None


def of_batches(run: History, loss: Reading) -> bool:
    """Whether this is a loss of the loop's batches, and not of the training set."""
    measured = zip(*run.series(LOSS), strict=True)
    return not run.setting.full_batch and (loss.step, loss.value) not in measured


def lies_in_rare_batches(run: History) -> bool:
    """Whether most measured losses are far above those of the steps just before and after them."""
    means, above = readings(run.watched, MEAN), []
    for loss in run.readings(LOSS):
        place = bisect(means, loss.step, key=lambda one: one.step)
        if 0 < place < len(means) and not _follows_a_short_batch(run, loss):
            near = median(one.value for one in means[max(place - 2, 0) : place + 2])
            above.append(0 < SETBACK * near < loss.value - 2 * loss.stderr)
    return 2 * sum(above) > len(above)


def _follows_a_short_batch(run: History, loss: Reading) -> bool:
    setting = run.setting
    ends_epoch = not (setting.replacement or loss.step % setting.steps_per_epoch)
    return ends_epoch and bool(setting.short_batch)


def _means(run: History) -> list[Reading]:
    """The steps' mean losses, unless they may be of other examples or another loss."""
    scoped = any(note.startswith((SCOPE, SMALLER_SUM)) for note in run.notes)
    comparable = run.setting.uniform and not (run.doubts or ORDER in run.alerts or scoped)
    return readings(run.watched, MEAN) if comparable and not lies_in_rare_batches(run) else []


def _scatter(means: list[Reading]) -> float:
    """How far one of them may be off by chance, from the changes between neighbours."""
    changes = sorted(abs(a.value - b.value) for a, b in pairwise(means))
    return changes[3 * len(changes) // 4] if changes else 0.0


def _levels(run: History) -> list[Reading]:
    """The mean loss in each part of the run, at its middle step."""
    means, levels = _means(run), []
    # A part's few values can agree by chance, so the scatter between all neighbours counts too.
    scatter = _scatter(means)
    for _, part in groupby(means, lambda one: (one.step - 1) * PARTS // means[-1].step):
        steps, values, _ = zip(*part, strict=True)
        if len(values) > 1:
            stderr = max(stdev(values), scatter) / math.sqrt(len(values))
            levels.append(Reading(steps[len(steps) // 2], fmean(values), stderr))
    return levels
