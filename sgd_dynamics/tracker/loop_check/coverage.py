"""Whether the loop draws from all of the data, or keeps coming back to a part of it.

Of m examples, H even draws leave about m·exp(−H/m) unseen, and a shuffle leaves fewer still.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.chance import FALSE_ALARMS, at_least
from sgd_dynamics.tracker.loop_check.index import Index

DEVIATIONS, HARMLESS, UNEVEN = 4.0, 0.03, 1.15
ECHOED = 4  # So many batches with further steps, beside as many without, are an uneven draw.
ECHOES = 16  # A loop may take so many steps on one batch before it moves on.
# A statistic's excess over SLACK standard deviations is summed over the draws, from where that sum
# was last zero. By chance it passes TILTED about once in 10¹⁰ draws.
SLACK, TILTED = 0.3, 50.0


@dataclass
class Coverage:
    """Since step `since`: `draws` of our examples, of `due` ones, and each one's count in `seen`.

    `came` has the step at which each was last drawn. `returns` are the sum and the sum of squares
    of how many came back together. `partial` says that too many have stayed unseen,
    or that the draws favour one kind of example: `tilts` are those sums, all small at `level_at`.
    """

    since: int = 0
    latest: int = 0
    draws: int = 0
    due: float = 0.0
    came: dict[int, int] = field(default_factory=dict)
    returns: tuple[int, int] = (1, 1)
    echoes: int = 0
    repeated: int = 0
    single: int = 0
    seen: dict[int, int] = field(default_factory=dict)
    pairs: int = 0  # of draws of one example
    before: list[int] = field(default_factory=list)
    partial: bool = False
    tilts: list[float] = field(default_factory=list)
    level_at: int = 0

    @property
    def lump(self) -> float:
        """How many examples are drawn as one: a whole batch, if the batches never change."""
        return self.returns[1] / self.returns[0]

    def see(
        self,
        step: int,
        looks: Sequence[Look],
        index: Index,
        spare: float,
        turning: bool,
        shuffled: bool,
    ) -> None:
        """The share `spare` of the examples may be left over in an epoch.

        At a step that is `turning` to a new epoch, a flip-flop order takes its last batch again.
        """
        # A step may pass its batch again, or the last one's, as for a GAN's generator.
        earlier = [self.before, *(look.places for look in looks)]
        others = [
            one for one, last in zip(looks, earlier, strict=False) if one.places != last or not last
        ]
        for look in others or looks[:1]:
            new = set(look.places).difference(self.before)
            if step == self.latest + 1 and len(look.places) >= 4 and not turning:
                self.repeated += look.places == self.before and not self.echoes
                self.single += bool(new and not self.echoes)
            self.echoes = self.echoes + 1 if look.places and not new else 0
            self.before = look.places
            if 0 < self.echoes < ECHOES:
                continue
            self.draws += len(new or look.places)
            found = look.given or len(look.places)
            self.due += look.due * (len(new or look.places) / found if found else 1)
            self._count_returns(step, new or set(look.places))
            if shuffled and new and not index.mistakes_others:
                self._tilt(step, index.scores[list(new)])
            for place in look.places:
                times, drawn = self.seen.get(place, 0), place in new or not new
                self.seen[place], self.pairs = times + drawn, self.pairs + times * drawn
        self.latest, count = step, len(index)
        unseen, chance = count - len(self.seen), math.exp(-self.draws / count)
        allowed = count * (spare + HARMLESS)
        # Examples that the loop alters are never seen, but they are trained on.
        recognized = self.draws >= self.due * (0.95 if index.share == 1 else 0.6)
        few = at_least((unseen - allowed) / self.lump, count / self.lump, chance) < FALSE_ALARMS
        twice = at_least(self.repeated, self.repeated + self.single, min(self.lump / count, 1))
        if min(self.repeated, self.single) >= ECHOED and twice < FALSE_ALARMS:
            self.partial = True
        elif recognized and max(self.tilts, default=0) > TILTED and not self.partial:
            self.partial, self.since = True, max(self.since, self.level_at + 1)
        elif unseen <= allowed:
            self.restart(step)
        elif recognized and (few or (not index.twins and self._repeats_too_often(count, spare))):
            self.partial = True

    def _count_returns(self, step: int, places: set[int]) -> None:
        groups = Counter(self.came[place] for place in places if place in self.came).values()
        self.returns = self.returns[0] + sum(groups), self.returns[1] + sum(g * g for g in groups)
        self.came |= dict.fromkeys(places, step)

    def _tilt(self, step: int, scores: Tensor) -> None:
        excess = (scores - SLACK).sum(0)
        self.tilts = (excess + excess.new_tensor(self.tilts or 0)).clamp(min=0).tolist()
        self.level_at = step if max(self.tilts) < TILTED / 8 else self.level_at

    def _repeats_too_often(self, count: int, spare: float) -> bool:
        """Even draws give H²/2m pairs of one example, and a shuffle fewer."""
        even = self.draws**2 / (2 * count * (1 - spare))
        return self.pairs > UNEVEN * even + (1 + DEVIATIONS) * self.lump * (1 + math.sqrt(even))

    def restart(self, step: int) -> None:
        kept = {name: getattr(self, name) for name in ("before", "echoes", "came", "returns")}
        vars(self).update(vars(Coverage(step, step, **kept)))
