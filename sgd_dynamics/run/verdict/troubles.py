"""What went wrong in measuring a run, and what else puts its numbers in doubt."""

import math
from collections.abc import Iterator

from sgd_dynamics.run.history import ERROR, Record
from sgd_dynamics.run.verdict.judgement import Judgement

# An error this large in the stability ratio, or this share of a ratio above 1, hides the regime.
LARGE_ERROR = 0.2


def doubts(judged: Judgement) -> list[str]:
    """Reasons to distrust the verdict, the gravest first."""
    found = []
    if judged.outcome == "finished" and max(judged.at) == 0:
        found.append("The optimizer took no step. Is it the one that your loop uses?")
    found += judged.run.doubts
    # A diverging run breaks its own measurements, and its divergence is not in doubt.
    if judged.diverged:
        return found
    found += failures(judged)
    ratio = judged.lately("stability/ratio")
    if ratio and ratio.stderr > LARGE_ERROR * max(ratio.value, 1):
        found.append(
            f"The ratio of sharpness to its limit is too uncertain to rely on ({ratio} at step "
            f"{ratio.step:,}). Measure more examples, with examples=."
        )
    return found


def failures(judged: Judgement) -> Iterator[str]:
    steps: dict[str, list[int]] = {}
    for step, record in judged.at.items():
        for problem in _problems(record, bool(judged.run.doubts)):
            steps.setdefault(problem, []).append(step)
    for problem, (first, *others) in steps.items():
        later = f" and {len(others):,} later measurement{'s' * (len(others) > 1)}" if others else ""
        cause = judged.at[first].get(problem)
        what = f"{problem.removeprefix(ERROR)} failed: {cause}" if cause else f"{problem}."
        yield f"At step {first:,}{later}, {what}"


def _problems(record: Record, doubted: bool) -> Iterator[str]:
    """The record's error keys, and a phrase for anything else that went wrong in it.

    In a `doubted` run, values may be marked although their solves converged.
    """
    yield from (key for key in record if key.startswith(ERROR))
    if not math.isfinite(record.get("probe/loss", 0)):
        yield "the loss was not finite"
    flags = (key for key in record if key.endswith(("/converged", "_converged")))
    if unmet := [key for key in flags if not record[key]]:
        what = "values are marked as not converged" if doubted else "a solve did not converge"
        yield f"{what} (see {', '.join(unmet)})"
