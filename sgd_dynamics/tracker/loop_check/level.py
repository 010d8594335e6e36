"""Whether the loop's losses stay far below the measured one, as when it clamps rare values.

A shuffled epoch takes every example once, so its mean loss is about the measured one, or above it.
"""

import math
from itertools import takewhile
from statistics import fmean

from sgd_dynamics.run import Run
from sgd_dynamics.stability.events import AFTER_SPIKE
from sgd_dynamics.stability.readings import readings

FACTOR, IN_A_ROW, STEADY = 3.0, 2, 1.25
LATEST = 16  # steps


def is_too_low(run: Run) -> bool:
    """Over the epoch before each of the latest records, whose loss is steady, as no spike's is."""
    calm = [record for record in run.records if not record.get(AFTER_SPIKE)]
    losses, k = readings(calm, "probe/loss")[-IN_A_ROW - 1 :], run.setting.steps_per_epoch
    if len(losses) <= IN_A_ROW or losses[-1].step - losses[0].step < k:
        return False
    if max(one.value for one in losses) > STEADY * min(one.value for one in losses):
        return False
    rows = run.readings("steps/loss")
    for loss in losses[1:]:
        # Any two epochs' length of steps holds a whole one.
        start = max((row.step for row in rows if row.step <= loss.step - 2 * k), default=0)
        own = [row for row in rows if start < row.step <= loss.step]
        if not own or own[-1].step - start < (2 * k if start else k):
            return False
        lengths = [b.step - a for a, b in zip([start, *(r.step for r in own)], own, strict=False)]
        mean = fmean([row.value for row in own], lengths)
        if not 0 < FACTOR * mean < loss.value - 2 * loss.stderr:
            return False
    return True


def lately(run: Run, step: int, steps: int = LATEST) -> float:
    """The mean loss of so many of the loop's latest steps. It is NaN if too few were seen."""
    losses, counts = [], []
    since = step - step // 16 - 2 * steps
    for row in takewhile(lambda row: row["step"] > since, reversed(run.watched)):
        if "steps/loss" in row:
            losses.append(row["steps/loss"])
            counts.append(row["steps/count"])
        if sum(counts) >= steps:
            return fmean(losses, counts)
    return math.nan
