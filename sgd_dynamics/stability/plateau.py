"""Where a curve of sharpness levels off."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from math import inf, isclose, isfinite, nan
from statistics import median

from sgd_dynamics.stability.events import AFTER_SPIKE
from sgd_dynamics.stability.readings import Reading, Record, readings

BAND = 0.05
FEWEST = 4
RATIO = "stability/ratio"


@dataclass(frozen=True)
class Plateau:
    """From step `start` to the end, sharpness had this median and stayed in [low, high].

    The range reaches two standard errors beyond the readings, and `stderr` is a typical reading's.
    `ratio` is sharpness over the threshold that the run ends with, or None without a threshold.
    Where a schedule moved the threshold under the plateau, `first_ratio` is that at its start.
    """

    start: int
    sharpness: float
    ratio: float | None
    low: float
    high: float
    stderr: float = 0.0
    ratio_stderr: float = 0.0
    first_ratio: Reading | None = None


def find_plateau(records: Iterable[Record], key: str) -> Plateau | None:
    """The final stretch over which `key` is level, or None if it is still moving at the end.

    The level is the median over the last quarter of the steps. The stretch is as long as the
    running median of three stays within 5% of it, plus the curve's own jitter. It must cover that
    quarter and four measurements, and its halves must agree to half of that band.
    """
    finite = [record for record in records if isfinite(record.get(key, nan))]
    # Those that a spike has caused are no fair sample, but they count for the range.
    kept = [record for record in finite if not record.get(AFTER_SPIKE)]
    if len(kept) < FEWEST:
        return None
    steps, values = [record["step"] for record in kept], [record[key] for record in kept]
    last_quarter = steps[-1] - (steps[-1] - steps[0]) / 4
    tail = max(FEWEST, sum(step >= last_quarter for step in steps))
    level = median(values[-tail:])
    band = BAND * abs(level) + min(_jitter(values[-tail:]), 2 * BAND * abs(level))

    smooth = [median(values[max(i - 1, 0) : i + 2]) for i in range(len(values))]
    outside = [i for i, value in enumerate(smooth) if abs(value - level) > band]
    start = outside[-1] + 1 if outside else 0
    stretch = values[start:]
    if len(stretch) < tail:
        return None
    half = len(stretch) // 2
    if abs(median(stretch[:half]) - median(stretch[-half:])) > band / 2:
        return None
    return _described([record for record in finite if record["step"] >= steps[start]], key)


def _described(stretch: list[Record], key: str) -> Plateau:
    found = readings(stretch, key)
    level = _typical(found)
    margins = [(one.value, 2 * one.stderr if isfinite(one.stderr) else 0) for one in found]
    low, high = min(v - margin for v, margin in margins), max(v + margin for v, margin in margins)
    plateau = Plateau(level.step, level.value, None, low, high, level.stderr)
    if len(readings(stretch, RATIO)) < len(stretch):
        return plateau
    first, last = _at_first_threshold(stretch), _at_first_threshold(stretch[::-1])
    ratio = _typical(readings(last, RATIO))
    earlier = _typical(readings(first, RATIO)) if len(last) < len(stretch) else None
    return replace(plateau, ratio=ratio.value, ratio_stderr=ratio.stderr, first_ratio=earlier)


def _at_first_threshold(records: list[Record]) -> list[Record]:
    """The leading records whose threshold is the first one's, to within the band."""

    def threshold(record: Record) -> float:
        return record.get("stability/threshold", inf)

    first = threshold(records[0])
    return list(takewhile(lambda record: isclose(threshold(record), first, rel_tol=BAND), records))


def _typical(found: list[Reading]) -> Reading:
    """The median, with the median error: a fixed subset's error does not average out."""
    stderrs = [one.stderr for one in found]
    stderr = median(stderrs) if all(map(isfinite, stderrs)) else nan
    return Reading(found[0].step, median(one.value for one in found), stderr)


def _jitter(values: list[float]) -> float:
    """The median size of the second difference, to which a straight trend adds nothing."""
    triples = zip(values, values[1:], values[2:], strict=False)
    return median(abs(before - 2 * value + after) for before, value, after in triples)
