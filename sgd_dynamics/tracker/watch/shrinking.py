"""Tells clipping from a division of the gradients after backward, which changes the loss's scale.

Clipping leaves gradients at one length. A step that is shorter than that was not clipped, so
whatever shrank it is a factor on the loss.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median, pvariance

RECENT, ALIKE, UNLIKE = 32, 3, 16  # steps that are kept, and that show a fixed or a varying factor
LESS, SAME = 0.95, 1e-3


@dataclass
class Shrinking:
    """`recent` has each step's factor beyond the known one, and its final length.

    Step `whole_at` was the latest to have none. The steps under the longest have lately had one
    `factor`, or one that `varies`.
    """

    recent: list[list[float]] = field(default_factory=list)
    whole_at: int = -1
    factor: float | None = None
    varies: bool = False

    @property
    def always(self) -> bool:
        """Whether each step so far was shrunk."""
        return self.whole_at < 0 and bool(self.recent)

    def see(self, step: int, factor: float, length: float) -> None:
        if self.factor or not (0 < factor < math.inf and 0 < length < math.inf):
            return
        self.recent = [*self.recent[1 - RECENT :], [factor, length]]
        if abs(factor - 1) < SAME:
            self.whole_at = step
            return
        lengths = [length for _, length in self.recent]
        # A limit may have been lower some steps ago.
        limits = {
            x for pair in pairwise(lengths) if math.isclose(*pair, rel_tol=1e-4) for x in pair
        }
        longest = max(lengths)
        free = [one for one in self.recent if one[1] < LESS * longest and one[1] not in limits]
        if not free or free[-1] is not self.recent[-1]:
            return
        # Once training has come to rest, clipping has one factor too.
        alike = [length for f, length in self.recent if math.isclose(f, factor, rel_tol=SAME)]
        latest = [f for f, _ in free[-ALIKE:] if math.isclose(f, factor, rel_tol=SAME)]
        if len(latest) == ALIKE and min(alike) < LESS * max(alike):
            # A count of tokens may be the same thrice, but most other steps then have another.
            others = sum(abs(f - 1) > SAME and abs(f / factor - 1) > SAME for f, _ in free)
            self.factor = median(latest) if factor < LESS and others < len(alike) else None
        elif len(free) >= UNLIKE and not self.varies:
            self.varies = _are_divided(free)


def _are_divided(steps: list[list[float]]) -> bool:
    """Other kinds of clipping, as by the largest entry, spare some steps and even the rest out."""
    spared = sum(abs(factor - 1) < SAME for factor, _ in steps)
    if 4 * spared > len(steps) or LESS < fmean(factor for factor, _ in steps) < 1 / LESS:
        return False
    after = pvariance([math.log(length) for _, length in steps])
    return 2 * after > pvariance([math.log(length / factor) for factor, length in steps])
