"""A run's events and plateau, and the verdict that puts them in words."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from sgd_dynamics.run.history import ERROR, blew_up
from sgd_dynamics.stability import EVENTS, Setting, find_event, find_plateau
from sgd_dynamics.stability.events import CONFIRMED

_OUTCOMES = {
    "running": "Still running, or cut off: last measured at",
    "finished": "Finished at",
    "diverged": "DIVERGED: last measured at",
    "interrupted": "Interrupted: last measured at",
    "failed": "Stopped by an error: last measured at",
}


class Summary:
    """What happened in a run. `print(summary)` gives the verdict.

    `events` maps each event to the step at which it was first seen, or None. `status` maps it to
    "seen", "true from the start", "not seen", "undetermined" or "not applicable", and `findings`
    to both with the reason. `plateau` is where sharpness levelled off, or None.
    """

    def __init__(
        self,
        setting: Setting,
        records: Sequence[Mapping[str, Any]],
        outcome: str,
        notes: Sequence[str],
    ) -> None:
        self.setting, self.outcome = setting, outcome
        self.findings = {event: find_event(event, setting, records) for event in EVENTS}
        self.events = {event: finding.step for event, finding in self.findings.items()}
        self.status = {event: finding.status for event, finding in self.findings.items()}
        judged = any("stability/sharpness" in record for record in records)
        self._sharpness = "stability/sharpness" if judged else "hessian/lambda_1"
        self.plateau = None if outcome == "diverged" else find_plateau(records, self._sharpness)
        self._records = {record["step"]: record for record in records}
        self._notes = list(notes)

    def __repr__(self) -> str:
        if not self._records:
            return "Nothing has been measured yet."
        parts = (
            self._header,
            self._course,
            self._event_lines,
            self._sharpness_lines,
            self._caveats,
        )
        return "\n".join(line for part in parts for line in part())

    def _header(self) -> Iterator[str]:
        setting, count = self.setting, len(self._records)
        rates = [record["lr"] for record in self._records.values()]
        low, high = min(rates), max(rates)
        rate = f"η = {low:.4g}" if low == high else f"η between {low:.3g} and {high:.3g}"
        momentum = " with momentum" if setting.update == "momentum" else ""
        yield (
            f"n = {setting.n}, b = {setting.batch_size}, k = {setting.steps_per_epoch}, "
            f"{setting.scheme}; {setting.optimizer}{momentum}, {rate}."
        )
        data = "all examples"
        if setting.examples < setting.n:
            data = f"a fixed subset of {setting.examples:,} examples"
        yield (
            f"{_OUTCOMES[self.outcome]} {self._when(max(self._records))}; "
            f"{count:,} measurement{'s' * (count != 1)} on {data}."
        )

    def _event_lines(self) -> Iterator[str]:
        """Events in the order in which they came, then the rest."""
        seen = {event: step for event, step in self.events.items() if step is not None}
        order = sorted(seen, key=seen.__getitem__)
        for event in order:
            yield f"{EVENTS[event]}: {self._onset(event, seen[event])}."
            if event == "proposition_8":
                yield from (f"  {line}" for line in self._proposition_8(seen[event]))
        absent = [event for event in EVENTS if event not in seen]
        for finding, events in groupby(absent, self.findings.__getitem__):
            yield f"{_titles(events)}: {finding.status} ({finding.reason})."
        if len(order) > 1:
            first = [event for event in order if seen[event] == seen[order[0]]]
            tie = ", between the same two measurements" if len(first) > 1 else ""
            if seen[order[0]] != min(self._records):
                yield f"First: {_titles(first)}{tie}."

    def _onset(self, event: str, step: int) -> str:
        after, record = self.findings[event].after, self._records[step]
        if after is None:
            onset = "true from the start"
        else:
            epochs = f"epochs {self._records[after]['epoch']:.4g} and {record['epoch']:.4g}"
            in_epochs = "" if self.setting.full_batch else f" ({epochs})"
            onset = f"first met between steps {after:,} and {step:,}{in_epochs}"
        if examples := record.get(f"{CONFIRMED}examples"):
            onset += f", confirmed on {int(examples):,} examples"
        return onset

    def _proposition_8(self, step: int) -> Iterator[str]:
        record = self._records[step]
        prefix = f"{CONFIRMED if f'{CONFIRMED}prop8/ratio' in record else ''}prop8/"
        locality = record[f"{prefix}locality"]
        verdict = "holds" if locality <= 0.1 else "is doubtful" if locality < 1 else "fails"
        yield f"Its hypothesis c‖g‖ ≪ 1 {verdict} there: c‖g‖ = {locality:.2g}."
        paper, exact = (
            _conclusion(record.get(f"{prefix}log_ratio_{kernel}", math.nan))
            for kernel in ("paper", "exact")
        )
        yield "Its conclusion, that the regularizer's step outgrows GD's:"
        yield f"  there it {paper} with the paper's kernel and {exact} with the exact one;"
        later = [r for at, r in self._records.items() if at > step and "prop8/ratio" in r]
        by_paper, by_exact = (
            sum(record.get(f"prop8/log_ratio_{kernel}", math.nan) > 0 for record in later)
            for kernel in ("paper", "exact")
        )
        yield (
            f"  of {len(later):,} later measurements, it holds at {by_paper:,} with the paper's "
            f"and at {by_exact:,} with the exact one."
        )

    def _sharpness_lines(self) -> Iterator[str]:
        name = "Preconditioned sharpness" if self.setting.update == "adaptive" else "Sharpness"
        if self._sharpness == "hessian/lambda_1":
            name = "The Hessian's top eigenvalue"
        if plateau := self.plateau:
            share = "" if plateau.ratio is None else f", {plateau.ratio:.3g} of the threshold"
            yield (
                f"{name} levelled off at {plateau.sharpness:.4g} (range {plateau.low:.4g} to "
                f"{plateau.high:.4g}){share}, from {self._when(plateau.start)}."
            )
            return
        values = {
            step: record[self._sharpness]
            for step, record in self._records.items()
            if math.isfinite(record.get(self._sharpness, math.nan))
        }
        if len(values) == 1:
            ((step, value),) = values.items()
            yield f"{name} was {value:.4g} at step {step:,}."
        elif values:
            first, peak, last = min(values), max(values, key=values.__getitem__), max(values)
            course = f"went from {values[first]:.4g} to {values[last]:.4g}"
            if peak not in (first, last):
                course += f", with a peak of {values[peak]:.4g} at step {peak:,}"
            yield f"{name} {course}; no plateau was seen."

    def _course(self) -> Iterator[str]:
        """Warn of a run that did not train, or that blew up without overflowing."""
        if self.outcome == "finished" and max(self._records) == 0:
            yield "The optimizer took no step. Is it the one that your loop uses?"
        first, last = (self._records[end(self._records)].get("probe/loss", 0) for end in (min, max))
        if math.isfinite(last) and blew_up(first, last):
            yield f"The loss BLEW UP, from {first:.3g} to {last:.3g}."

    def _caveats(self) -> Iterator[str]:
        if self.setting.update == "momentum" and not self.setting.obstacle("proposition_8"):
            yield "With momentum, Proposition 8 is an extrapolation: it uses η/(1 − β) for η."
        if self.setting.update != "unknown":
            yield "Thresholds assume no gradient clipping."
        yield from self._notes
        trouble: dict[str, list[int]] = {}
        for step, record in self._records.items():
            for problem in _problems(record):
                trouble.setdefault(problem, []).append(step)
        for problem, steps in trouble.items():
            later = f" and {len(steps) - 1:,} later" if len(steps) > 1 else ""
            cause = self._records[steps[0]].get(problem)
            what = f"{problem.removeprefix(ERROR)} failed" if cause else problem
            yield f"At step {steps[0]:,}{later}, {what}{f': {cause}' if cause else '.'}"

    def _when(self, step: int) -> str:
        if self.setting.full_batch:
            return f"step {step:,}"
        return f"step {step:,} (epoch {self._records[step]['epoch']:.4g})"


def _titles(events: Iterable[str]) -> str:
    return ", ".join(EVENTS[event] for event in events)


def _conclusion(log_ratio: float) -> str:
    if math.isnan(log_ratio):
        return "fails (ratio 0)"
    ratio = f"{10**log_ratio:.3g}" if abs(log_ratio) < 3 else f"10^{log_ratio:.1f}"
    return f"{'holds' if log_ratio > 0 else 'fails'} (ratio {ratio})"


def _problems(record: Mapping[str, Any]) -> Iterator[str]:
    """The record's error keys, and a phrase for anything else that went wrong in it."""
    yield from (key for key in record if key.startswith(ERROR))
    if not math.isfinite(record.get("probe/loss", 0)):
        yield "the loss was not finite"
    if any(key.endswith("/converged") and not value for key, value in record.items()):
        yield "an eigensolve stopped short of its tolerance"
