"""The observed break-even point: where one twin's curvature parts from another's."""

from collections.abc import Sequence

import numpy as np

from sgd_dynamics.experiments.analysis.seeds import over_seeds
from sgd_dynamics.run import Run
from sgd_dynamics.stability import Finding
from sgd_dynamics.stability.events import STREAK

OBSERVED, OBSERVED_TITLE = "observed_break_even", "Observed break-even"
SHARPNESS, FISHER_TRACE = "hessian/lambda_1", "fisher/trace"
# A few seeds give a poor standard deviation: a gap of just one is chance too often.
DEVIATIONS = 2
# The noise of SGD biases every quantity a little from the first epoch on, and with enough seeds or
# a small enough rate that bias passes any spread. It is no break-even point.
MARGIN = 0.02


def find_parting(
    runs: Sequence[Run],
    reference: Sequence[Run],
    keys: Sequence[str] = (SHARPNESS, FISHER_TRACE),
    margin: float = MARGIN,
) -> Finding:
    """The first of three measurements in a row at which all `keys` are apart, each on one side.

    A key is apart where the means over the seeds of `runs` and of `reference` differ by more than
    twice the standard deviation over seeds, and by more than `margin` of the reference's value.
    """
    check_margin(margin)
    groups = (runs, reference)
    if any(len(group) == 1 and group[0].config.get("seed") is not None for group in groups):
        return Finding("undetermined", reason="one seed gives no spread")
    # A model that returns its loss has no Fisher trace.
    keys = [key for key in keys if key != FISHER_TRACE or reference[0].series(key)[0]] or keys
    sides = [_sides(runs, reference, key, margin) for key in keys]
    steps = sorted(set(sides[0]).intersection(*sides[1:]))
    if len(steps) <= STREAK:
        return Finding("undetermined", reason=_cut_short(groups) or "too few measurements")

    streak: list[int] = []
    for step in steps:
        if not all(side[step] for side in sides):
            streak = []
        elif streak and all(side[step] == side[streak[0]] for side in sides):
            streak.append(step)
        else:
            streak = [step]
        if len(streak) == STREAK:
            index = steps.index(streak[0])
            if not index:
                return Finding("true from the start", streak[0])
            return Finding("seen", streak[0], steps[index - 1])
    if streak:
        return Finding("undetermined", reason=f"apart from step {streak[0]:,}, too near the end")
    if reason := _cut_short(groups):
        return Finding("undetermined", reason=reason)
    return Finding("not seen", reason="never apart three times in a row")


def check_margin(margin: float) -> None:
    if not 0 <= margin < 1:
        raise ValueError(f"The margin must be at least 0 and below 1, not {margin}.")


def _sides(
    runs: Sequence[Run], reference: Sequence[Run], key: str, margin: float
) -> dict[int, int]:
    """For each step that both groups have: 1 if `runs` are above, −1 if below, 0 if not apart."""
    ours, theirs = over_seeds(runs, key), over_seeds(reference, key)
    steps, i, j = np.intersect1d(ours.steps, theirs.steps, return_indices=True)
    gap = ours.mean[i] - theirs.mean[j]
    spread = DEVIATIONS * np.hypot(ours.deviation[i], theirs.deviation[j])
    apart = np.abs(gap) > np.maximum(spread, margin * np.abs(theirs.mean[j]))
    return dict(zip(steps.tolist(), (np.sign(gap) * apart).astype(int).tolist(), strict=True))


def _cut_short(groups: Sequence[Sequence[Run]]) -> str:
    outcomes = {run.outcome for group in groups for run in group} - {"finished"}
    if not outcomes:
        return ""
    return "a run diverged" if "diverged" in outcomes else "a run has not finished"
