"""A run's logged values as the curves of a chart."""

import itertools
import math
from typing import Any, cast

import numpy as np

from sgd_dynamics.charts import Series
from sgd_dynamics.run.history import LEAP, History
from sgd_dynamics.run.verdict.spikes import BRIEF, leap_of_rate
from sgd_dynamics.stability.events import CONFIRMED
from sgd_dynamics.stability.readings import Reading

# A curve of so few points shows them, or the lines between would pass for measurements.
SPARSE = 15


def limit_curve(run: History, key: str, label: str, colour: str) -> list[Series]:
    """A level that is inverse to the learning rate, which is known between measurements too."""
    rows = [row for row in run.records if row.get(key, 0) * row.get("lr", 0) > 0]
    rates = {row["step"]: row["steps/lr_max"] for row in run.watched if row.get("steps/lr_max")}
    if not (rows and rates):
        return curves(run, (key, label, colour), dash="--")
    rates |= {row["step"]: row["lr"] for row in rows}
    x = np.array(sorted(step for step in rates if step >= rows[0]["step"]))
    gains = np.interp(x, [row["step"] for row in rows], [row[key] * row["lr"] for row in rows])
    return [Series(label, x, gains / [rates[step] for step in x], colour, dash="--")]


def curves(run: History, *lines: tuple[str, str, str], dash: str = "-") -> list[Series]:
    """A curve for each (key, label, colour) that was measured, and points for confirmations."""
    series = []
    for key, label, colour in lines:
        found = run.readings(key)
        marker = "." if dash == "-" and len(found) <= SPARSE else None
        found = _broken_at_leaps(found, run) if len(found) <= SPARSE else found
        series += curve(found, label, colour, dash=dash, marker=marker)
        if dash == "-":
            confirmed = run.readings(CONFIRMED + key)
            series += curve(confirmed, "on more examples", colour, dash="", marker="o", of=label)
    return series


def _broken_at_leaps(found: list[Reading], run: History) -> list[Reading]:
    """A line across a leap of the rate would show its sudden effect as a slow change."""
    leaps = [spike for spike in run.spikes if leap_of_rate(spike)]
    breaks = {spike.step - 0.5 for spike in leaps}
    for spike, record in itertools.product(leaps, run.records):  # One may fall inside the leap.
        inside = 0 <= record["step"] - spike.step <= BRIEF
        if inside and record.get("lr", 0) > LEAP * spike.lr_before:
            breaks.add(record["step"] + 0.5)
    inner = [step for step in breaks if found and found[0].step < step < found[-1].step]
    gaps = [Reading(cast(int, step), math.nan, math.nan) for step in inner]
    return sorted([*gaps, *found], key=lambda one: one.step)


def curve(found: list[Reading], label: str, colour: str, **style: Any) -> list[Series]:
    if not found:
        return []
    x, y, error = np.transpose(found)
    return [Series(label, x, y, colour, low=y - error, high=y + error, **style)]
