"""From a run's records to its events: three measurements in a row at a criterion's edge."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal, Self

from sgd_dynamics.stability.readings import Reading, Record, reading
from sgd_dynamics.stability.setting import Setting

Status = Literal["seen", "true from the start", "not seen", "undetermined", "not applicable"]

EVENTS = {
    "proposition_8": "Proposition 8's inequality",
    "edge_of_stability": "Edge of stability",
    "break_even": "Break-even point",
    "stochastic_edge": "Stochastic edge",
}
# For each event, the key of its ratio and the level at which the ratio counts.
CRITERIA = {
    "proposition_8": ("prop8/ratio", 1.0),
    "edge_of_stability": ("stability/ratio", 0.95),
    "break_even": ("stability/break_even", 0.95),
    "stochastic_edge": ("stability/batch_sharpness_ratio", 0.95),
}
EDGES = ("edge_of_stability", "break_even", "stochastic_edge")
# TensorBoard lists groups alphabetically, and these single points belong after the curves.
CONFIRMED = "verified/"
# In a run with fresh samples, marks criteria that were taken on the fixed subset all the same.
FIXED_SUBSET = "stability/fixed_subset"
# Marks a measurement that a spike caused. Sharpness dips just then, so it ends no streak.
AFTER_SPIKE = "probe/after_spike"
STREAK = 3
# On fresh samples, a streak's mean less two standard errors must come this close to the level.
SLACK = 0.05
# An adaptive optimizer's preconditioner rests on too few gradients in its first steps.
ADAPTIVE_WARM_UP = 10


@dataclass(frozen=True)
class Finding:
    """What a run says about one event.

    A seen event began after step `after`, where it was last absent, and no later than `step`.
    For any other status, `reason` says why there is no step. One that was not seen is `touched` if
    its ratio reached the level, but did not stay there.
    """

    status: Status
    step: int | None = None
    after: int | None = None
    reason: str = ""
    touched: bool = False


def find_event(event: str, setting: Setting, records: Iterable[Record]) -> Finding:
    """Judge one of `EVENTS` from a run's records alone."""
    if obstacle := setting.obstacle(event):
        return Finding("not applicable", reason=obstacle)
    return Watch(event, setting, records).finding()


class Watch:
    """Follows one criterion along the records, and says when more data should be consulted.

    Fresh samples err independently, so a streak grows until its mean is certain enough. On a fixed
    subset, a streak can begin only at a measurement that was repeated on more data. Such a subset
    repeats its error, so the difference found there is added to its later readings.
    """

    def __init__(self, event: str, setting: Setting, records: Iterable[Record]) -> None:
        self._event, self._setting = event, setting
        self._key, self._level = CRITERIA[event]
        # All that follows is plain values, which `kept_in` stores.
        self._read = 0
        self._first_step: int | None = None
        self._last_absent: int | None = None
        self._streak: list[tuple[int, float, float]] = []
        self._possible: list[int] = []  # The streak, if doubtful readings are counted too.
        self._first_possible_event: int | None = None
        self._peak: tuple[int, float, float] | None = None
        self._confirmed_peak: tuple[int, float, float] | None = None
        self._too_early = False
        self._unsound = 0
        self._unsound_at_edge = 0
        self._offset = 0.0
        self._confirmations = 0
        self._patience = 0
        self._established = False
        self._follow(records)

    @classmethod
    def kept_in(
        cls, state: dict[str, Any], event: str, setting: Setting, records: Sequence[Record]
    ) -> Self:
        """The watch over `records`, having read only those added since it was left in `state`."""
        watch, key = cls(event, setting, ()), f"watch/{event}"
        if key in state and state[key]["_read"] <= len(records):
            vars(watch).update(state[key])
        if not watch._established:
            watch._follow(records[watch._read :])
        state[key] = {name: value for name, value in vars(watch).items() if name != "_setting"}
        return watch

    def wants_confirmation(self, record: Record) -> bool:
        """Whether the next measurement, taken on the subset, should be repeated on more data."""
        if self._established or not self._on_fixed_subset:
            return False
        if not (reading(record, self._key) and counted(self._setting, record)):
            return False
        ratio, doubtful = record[self._key], self._is_doubtful(record)
        met = ratio + self._offset >= self._level
        if self._streak:
            return doubtful or not met
        # The subset may read low, and an old offset may be stale: look again, ever more rarely.
        upper = ratio + max(self._offset, 0) + 2 * record.get(f"{self._key}_stderr", 0)
        near = doubtful or upper >= self._level
        return (met and not doubtful) or (near and self._patience <= 0)

    def finding(self) -> Finding:
        if self._established:
            step = self._streak[0][0]
            if step == self._first_step:
                return Finding("true from the start", step)
            after = self._first_step if self._last_absent is None else self._last_absent
            return Finding("seen", step, after)
        if self._unsound_at_edge >= STREAK or (self._unsound and self._peak is None):
            reason = f"{self._unsound:,} of its measurements are marked as not converged"
            return Finding("undetermined", reason=reason)
        if self._peak is None:
            return Finding("undetermined", reason=self._why_unmeasured())
        if 0 < len(self._streak) < STREAK:
            reason = f"met from step {self._streak[0][0]:,}, but not yet three times in a row"
            return Finding("undetermined", reason=reason)
        if self._first_possible_event is not None:
            return self._doubt(self._first_possible_event)
        if self._possible:
            return self._doubt(self._possible[0])
        return self._not_seen(Reading(*self._peak))

    @property
    def _on_fixed_subset(self) -> bool:
        return self._setting.examples < self._setting.n and not self._setting.fresh

    def _is_doubtful(self, record: Record, prefix: str = "") -> bool:
        return self._event == "proposition_8" and bool(record.get(f"{prefix}prop8/undetermined"))

    def _follow(self, records: Iterable[Record]) -> None:
        for record in records:
            self._read += 1
            if self._first_step is None:
                self._first_step = record["step"]
            if reading(record, self._key) is None:
                continue
            if counted(self._setting, record):
                self._add(record)
            elif _warming_up(self._setting, record):
                self._too_early = True
            else:
                self._unsound += 1
                self._unsound_at_edge += record[self._key] >= self._level
            if self._established:
                return

    def _add(self, record: Record) -> None:
        own, confirmed = reading(record, self._key), reading(record, CONFIRMED + self._key)
        assert own is not None
        self._peak = _higher(self._peak, own)
        self._patience -= 1
        if confirmed:
            self._confirmed_peak = _higher(self._confirmed_peak, confirmed)
            self._offset = confirmed.value - own.value
            self._confirmations += 1
            self._patience = 2**self._confirmations
        ratio = confirmed.value if confirmed else own.value + self._offset

        met = ratio >= self._level
        if self._streak and not met and record.get(AFTER_SPIKE):
            return
        unconfirmed = met and self._on_fixed_subset and not (confirmed or self._streak)
        doubtful = unconfirmed or self._is_doubtful(record, CONFIRMED if confirmed else "")
        longer = [*self._streak, (own.step, ratio, own.stderr)]
        self._streak = longer if met and not doubtful else []
        self._established = len(self._streak) >= STREAK and self._is_certain(record)
        if met or doubtful:
            self._possible = [*self._possible, own.step][:STREAK]
        else:
            self._possible, self._last_absent = [], own.step
        if len(self._possible) == STREAK and self._first_possible_event is None:
            self._first_possible_event = self._possible[0]

    def _is_certain(self, record: Record) -> bool:
        """Whether the streak stands out from the errors of fresh samples."""
        if not self._setting.fresh:
            return True
        _, ratios, stderrs = zip(*self._streak, strict=True)
        repeated = record.get(FIXED_SUBSET)
        stderr = fmean(stderrs) if repeated else math.hypot(*stderrs) / len(ratios)
        if math.isnan(stderr):
            stderr = stdev(ratios) / math.sqrt(len(ratios))
        return fmean(ratios) - 2 * stderr >= self._level - SLACK

    def _not_seen(self, peak: Reading) -> Finding:
        reason = f"measurements peaked at {peak} times the limit, at step {peak.step:,}"
        highest = peak
        if self._confirmed_peak:
            highest = Reading(*self._confirmed_peak)
            reason += f", and on more examples at {highest}, at step {highest.step:,}"
        return Finding("not seen", reason=reason, touched=highest.value >= self._level)

    def _doubt(self, step: int) -> Finding:
        if self._on_fixed_subset and not self._confirmations:
            cause = "no solve on more data confirmed it"
        elif self._event == "proposition_8" and len(self._streak) < STREAK:
            cause = (
                "the answer hangs on u (how fast the gradients' noise changes), too uncertain there"
            )
        elif self._setting.fresh:
            cause = "its errors there are too large to tell"
        else:
            cause = "the solve on more data failed there"
        return Finding("undetermined", reason=f"possibly met from step {step:,}, but {cause}")

    def _why_unmeasured(self) -> str:
        if self._event == "stochastic_edge" and self._setting.examples < self._setting.batch_size:
            return "the measured examples are fewer than one batch; raise examples="
        if self._too_early:
            return f"the first {ADAPTIVE_WARM_UP} steps of an adaptive optimizer do not count"
        return "not measured"


def counted(setting: Setting, record: Record) -> bool:
    """Whether the record's criteria count: they converged, and the optimizer had warmed up."""
    flags = (record.get(f"{prefix}stability/converged", 1) for prefix in ("", CONFIRMED))
    return (setting.edition == 1 or all(flags)) and not _warming_up(setting, record)


def _warming_up(setting: Setting, record: Record) -> bool:
    return setting.update == "adaptive" and record["step"] <= ADAPTIVE_WARM_UP


def _higher(peak: tuple[int, float, float] | None, new: Reading) -> tuple[int, float, float]:
    return peak if peak and peak[1] >= new.value else (new.step, new.value, new.stderr)
