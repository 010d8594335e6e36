"""Whether the loop draws from all of the data, or keeps coming back to a part of it.

Of m examples, H even draws leave about m·exp(−H/m) unseen, and a shuffle leaves fewer still.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from sgd_dynamics.tracker.loop_check.census import Index, Look

DEVIATIONS, HARMLESS = 4.0, 0.03
ECHOES = 16  # A loop may take so many steps on one batch before it moves on.


@dataclass
class Coverage:
    """A tally since step `since`: `draws` of our examples, of `due` ones, and which were `seen`.

    `lump` is the most that one look drew, if steps were left out between looks: in a fixed order
    examples then come back in whole batches. `partial` says that too many have stayed unseen.
    """

    since: int = 0
    latest: int = 0
    draws: int = 0
    due: float = 0.0
    lump: int = 1
    echoes: int = 0
    seen: list[int] = field(default_factory=list)
    before: list[int] = field(default_factory=list)
    partial: bool = False

    def see(self, step: int, looks: Sequence[Look], index: Index, spare: float) -> None:
        """The share `spare` of the examples may be left over in an epoch."""
        for look in looks:
            new = set(look.places).difference(self.before)
            self.echoes = self.echoes + 1 if look.places and not new else 0
            self.before = look.places
            if 0 < self.echoes < ECHOES:
                continue
            self.draws += len(new or look.places)
            self.due += look.due * (
                len(new or look.places) / len(look.places) if look.places else 1
            )
            self.lump = max(self.lump, len(look.places) * (step > self.latest + 3))
            self.seen = sorted({*self.seen, *look.places})
        self.latest, count = step, len(index)
        unseen, chance = count - len(self.seen), math.exp(-self.draws / count)
        allowed = count * (spare + HARMLESS)
        scatter = math.sqrt(self.lump * count * chance * (1 - chance))
        # Examples that the loop alters are never seen, but they are trained on.
        recognized = self.draws >= self.due * (0.95 if index.share == 1 else 0.6)
        if unseen <= allowed:
            self.restart(step)
        elif recognized and unseen > allowed + count * chance + DEVIATIONS * scatter:
            self.partial = True

    def restart(self, step: int) -> None:
        vars(self).update(vars(Coverage(step, step, before=self.before)))
