"""Tells a leap of the loss, or of the gradient's norm, from the scatter between batches."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from sgd_dynamics.run import Spike
from sgd_dynamics.run.history import LEAP, SETTLED
from sgd_dynamics.tracker.watch.rows import Step

# The usual level is the median of LEVEL steps, and the usual scatter the largest change between
# neighbours among HISTORY. Both end LAG steps ago, so that a slow rise does not raise them.
LEVEL, HISTORY, LAG = 9, 64, 8
FEWEST = 12
# A spike is this many scatters above the level for two steps, or for one.
LASTING, SINGLE = 2.0, 12.0
RECORD = 2.0  # times the highest value among HISTORY
ALONE = 9.0  # The gradient norm's rise that counts where the loss is known and stays calm.
LONG_CALM = 24  # The most steps whose mean must confirm a recovery.
CALM = 4  # Steps in a row at the old level that make a recovery.
PATIENCE = 128  # Steps after which the new level counts as the usual one.
MOST_SPIKES = 100


class _Quantity(NamedTuple):
    """A spike rises by `rise` times its level, and by `floor` times the run's first level."""

    column: int
    rise: float
    floor: float


_QUANTITIES = {"loss": _Quantity(2, 0.2, 0.05), "gradient norm": _Quantity(3, 2.0, 0.5)}


@dataclass
class SpikeFinder:
    """`history` holds the latest steps outside of spikes. A rise of the loss names the spike.

    While the last spike lasts, `ceiling` is what its quantity must come back under. `active` says
    that it is still too recent for another to be looked for. `since` has its quantity's latest
    values, and `scatter` is their usual one. `rates` are the latest steps', in spikes too.
    """

    history: list[tuple[float, ...]] = field(default_factory=list)
    first: dict[str, float] = field(default_factory=dict)
    previous: tuple[float, ...] | None = None
    ceiling: float | None = None
    active: bool = False
    calm: int = 0
    scatter: float = math.inf
    since: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)

    def see(self, step: Step, spikes: list[Spike]) -> bool:
        """Bring `spikes` up to date, and return whether one has begun."""
        began, self.rates = False, [*self.rates[-LAG - 1 :], step.lr]
        if self.ceiling is not None:
            self._follow(step, spikes[-1])
        if not self.active or spikes[-1].quantity != "loss":
            began = self._look(step, spikes)
        if not self.active:
            self.history.append(tuple(step))
            del self.history[: -HISTORY - LAG]
        self.previous = tuple(step)
        return began

    def _look(self, step: Step, spikes: list[Spike]) -> bool:
        if len(self.history) < FEWEST + LAG or self.previous is None:
            return False
        for name in ("loss",) if self.active else _QUANTITIES:
            if not (found := self._leap(name, step)):
                continue
            start, level, peak, self.ceiling = found
            spike = Spike(start, name, level, peak, self.rates[0], max(self.rates))
            self.calm, self.since = 0, []
            if self.active:
                spike.step = spikes[-1].step
                spike.lr_before, spike.lr_peak = spikes[-1].lr_before, spikes[-1].lr_peak
                spikes[-1] = spike
                return False
            if len(spikes) >= MOST_SPIKES:
                spikes.remove(min(spikes, key=lambda one: one.peak / (abs(one.before) or 1)))
            spikes.append(spike)
            self.active = True
            return True
        return False

    def _leap(self, name: str, step: Step) -> tuple[int, float, float, float] | None:
        """The step at which it began, the level before, the peak and the level to return to."""
        column, rise, floor = _QUANTITIES[name]
        if name != "loss" and math.isfinite(step.loss):
            rise = ALONE
        # One high value is enough after a leap in the rate, or after an epoch's short last batch.
        leapt = max(self.rates[:-1], default=0) > LEAP * self.rates[0]
        previous = self.previous if self.previous and not leapt else step
        previous = previous if previous[0] == step.step - 1 else step
        value, before = step[column], previous[column]
        recent = [past[column] for past in self.history[-LAG - LEVEL : -LAG]]
        level = sorted(recent)[LEVEL // 2]
        if name not in self.first and math.isfinite(level):
            self.first[name] = abs(level)
        least = max(rise * abs(level), floor * self.first.get(name, math.inf))
        if not value - level > least:
            return None
        past = {one[0]: one[column] for one in self.history[:-LAG] if math.isfinite(one[column])}
        if len(past) < FEWEST:
            return None
        level = statistics.median([*past.values()][-LEVEL:])
        # Earlier jumps across a short batch are not scatter, and must not hide this one.
        changes = [past[at + 1] - past[at] for at in past if at + 1 in past]
        if len(changes) < 0.75 * len(past):  # In very short epochs, too few would be left.
            changes = [b - a for a, b in pairwise(past.values())]
        # Scatter goes both ways. A fall that no rise comes near is progress.
        scatter = min(max(map(abs, changes)), 2 * max(0, *changes))
        lasting = min(value, before) - level > max(least, LASTING * scatter)
        thrown = name == "loss" and self._thrown(step)
        if not (lasting or thrown or value - level > SINGLE * scatter):
            return None
        ceiling, self.scatter = level + max(least / 2, scatter), scatter
        start = step.step
        for earlier in reversed(self.history[-LAG:]):
            if earlier[0] != start - 1 or not earlier[column] > ceiling:
                break
            start -= 1
        # A loss that falls fast has left that level behind by the time of the spike.
        lately = [past[column] for past in self.history[-LAG:] if past[0] < start]
        lows = (statistics.median(lately[i : i + 3]) for i in range(len(lately) - 2))
        if (low := min(lows, default=level)) < level - scatter:
            level, ceiling = low, low + max(rise * abs(low) / 2, scatter)
        return start, level, max(value, before if lasting else value), ceiling

    def _thrown(self, step: Step) -> bool:
        """Whether a record loss follows a record gradient, which a hard batch does not explain."""

        def record(one: tuple[float, ...], column: int) -> bool:
            earlier = filter(math.isfinite, (past[column] for past in self.history[:-LAG]))
            return one[column] > RECORD * max(earlier, default=math.inf) > 0

        return record(step, 2) and record(self.previous or step, 3)

    def _rename(self, step: Step, spike: Spike) -> None:
        """A gradient's spike is the loss's once that has doubled, however much it scatters."""
        highest = max((past[2] for past in self.history[-LAG - LEVEL : -LAG]), default=math.nan)
        if step.loss > 2 * highest > 0:
            spike.quantity, spike.before, spike.peak = "loss", highest, step.loss
            self.ceiling, self.scatter, self.since = (1 + SETTLED) * highest, 0.0, []

    def _follow(self, step: Step, spike: Spike) -> None:
        if self.active and spike.quantity != "loss":
            self._rename(step, spike)
        value = step[_QUANTITIES[spike.quantity].column]
        if self.active and step.step - spike.step < PATIENCE // 4:
            spike.peak = max(spike.peak, value)
        if step.step <= spike.step + CALM:  # A rate that rises later is no cause of it.
            spike.lr_peak = max(spike.lr_peak, step.lr)
        # Gradients grow as learning starts. Where the loss is known, it tells whether that hurt.
        harmless = spike.quantity != "loss" and math.isfinite(step.loss)
        ceiling = max(self.ceiling or 0, harmless * math.sqrt(abs(spike.before * spike.peak)))
        self.calm = self.calm + 1 if value <= ceiling else 0
        # Over a long wait, a few low batches in a row come by chance.
        count = min(max(CALM, (step.step - spike.step) // 4), LONG_CALM)
        self.since = [*self.since, value][-LONG_CALM:]
        rise = statistics.fmean(self.since[-count:]) - spike.before
        allowed = max(SETTLED * abs(spike.before), self.scatter / 2 / math.sqrt(count))
        if self.calm >= CALM and (harmless or rise <= allowed):
            spike.recovered = step.step - CALM + 1
            self.ceiling = None
        if self.active and self.ceiling is None:
            self.active = False
            # The steps that led up to it are no part of the usual scatter.
            self.history = [past for past in self.history if past[0] < spike.step]
        elif self.active and step.step - spike.step >= PATIENCE:
            self.active, self.history = False, []
