"""A record's numbers with their standard errors, and how many of their digits to print."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Record = Mapping[str, Any]


class Reading(NamedTuple):
    """A value at a step. `stderr` is 0 where it is exact, and NaN where the error is unknown."""

    step: int
    value: float
    stderr: float

    def __str__(self) -> str:
        return plus_minus(self.value, self.stderr)


def reading(record: Record, key: str) -> Reading | None:
    """The record's value of `key`, or None if it has no finite one."""
    value = record.get(key, math.nan)
    if not math.isfinite(value):
        return None
    return Reading(record["step"], value, record.get(f"{key}_stderr", 0.0))


def readings(records: Iterable[Record], key: str) -> list[Reading]:
    return [found for record in records if (found := reading(record, key))]


def plus_minus(value: float, stderr: float) -> str:
    """`value ± stderr`, both ending at the error's first digit, or its second after a 1."""
    if not math.isfinite(stderr):
        return f"{value:.2g} (error unknown)"
    if stderr <= 5e-4 * abs(value) or not math.isfinite(value):
        return rounded(value)
    return f"{rounded(value, stderr)} ± {rounded(stderr, stderr)}"


def rounded(value: float, stderr: float = 0.0) -> str:
    """`value` with the digits that its error allows, and three where it has none."""
    if not (stderr > 5e-4 * abs(value) and math.isfinite(stderr)):
        return f"{value:#.3g}".removesuffix(".") if value else "0"
    place = math.floor(math.log10(stderr / 2))
    kept = round(value, -place) + 0.0  # The sum turns −0 into 0.
    if -6 <= place <= 4:
        return f"{kept:,.{max(-place, 0)}f}"
    return f"{kept:.{max(math.floor(math.log10(abs(kept))) - place, 0)}e}" if kept else "0"
