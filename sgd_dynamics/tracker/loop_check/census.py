"""Whether the loop trains on the measured data, from how often its rows are among our examples.

If we hold m of n examples, a batch of b has b·m/n of them on average. Looks add up until so many
were due that their absence means something.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from sgd_dynamics.tracker.loop_check.index import index_of
from sgd_dynamics.tracker.loop_check.strangers import is_strange
from sgd_dynamics.tracker.loop_loss import LoopLoss

DUE_ROWS = 16  # None is found by chance once in nine million times.
# Augmentation that hits whole batches at random has come and gone within FEWEST_LOOKS.
FEWEST_LOOKS, MOST_LOOKS = 8, 256


class Look(NamedTuple):
    """Of our examples, so many were `due` in one batch, and the model was `given` so many.

    `given` is None if its inputs were not seen, or are of another kind. `places` are those of ours
    that it was given, or else those in the loop's variables. The inputs are `strange` if they
    cannot be a batch of the data.
    """

    due: float
    given: int | None
    places: list[int]
    strange: bool = False

    @classmethod
    def at(
        cls, loss: LoopLoss, rows: int, held: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> "Look | None":
        index, setting = index_of(loss.data.examples), loss.setting()
        # Of whole batches in a fixed order, a look finds all the rows or none.
        in_lumps = index.share < 1 and not loss.data.examples.mixed
        if setting.replacement or "stream" in setting.scheme or in_lumps:
            return None
        held, given = ([t for t in ts if index.may_hold(t, rows)] for ts in (held, inputs))
        if not (held or given):
            return None
        direct = max(map(index.found, given), key=len, default=None)
        others = (t for t in held if all(t is not one for one in given))
        places = set(direct or (place for t in others for place in index.found(t)))
        if direct is None:
            return cls(rows * index.share, None, sorted(places))
        strange = len(direct) < rows and all(is_strange(tensor, loss, index) for tensor in given)
        return cls(rows * index.share, len(direct), sorted(places), strange)


@dataclass
class Census:
    """Since ours were last found, at step `found_at`, so many were `due` in so many `looks`.

    `fickle` says that they were once missed and came back. `inputs` and `anywhere` are the counted
    rows and those due, in the model's inputs and in all that the loop holds. `rate` is the second's
    ratio up to the latest find, and is small if the data set augments at random.
    So many steps had `strange` inputs, and so many `usual` ones.
    """

    found_at: int | None = None
    due: float = 0.0
    looks: int = 0
    fickle: bool = False
    held: list[int] = field(default_factory=list)
    inputs: tuple[int, float] = (0, 0.0)
    anywhere: tuple[int, float] = (0, 0.0)
    rate: float = 0.0
    strange: int = 0
    usual: int = 0

    def see(self, step: int, looks: Sequence[Look], whole: bool, batches: int) -> None:
        """The looks at a step of so many `batches`, which may be the `whole` data.

        Further looks may be at passes of another model's step, as of a GAN's generator.
        """
        if not looks:
            return
        strange = sum(not look.strange for look in looks) < min(batches, len(looks))
        self.strange += strange
        self.usual += any(look.given is not None and not look.strange for look in looks)
        for look in looks:
            if look.given is not None:
                self.inputs = self.inputs[0] + look.given, self.inputs[1] + look.due
            self.anywhere = self.anywhere[0] + len(look.places), self.anywhere[1] + look.due
        # A variable of a loop that has ended still holds its last batch.
        before, self.held = set(self.held), [place for look in looks for place in look.places]
        if (
            any(look.given for look in looks)
            or not before.issuperset(self.held)
            or (whole and self.held)
        ):
            self.fickle |= self.overdue and self.looks < FEWEST_LOOKS
            self.found_at, self.due, self.looks = step, 0.0, 0
            self.rate = min(1, max(0, self.anywhere[0] - 2) / max(1, self.anywhere[1]))
        else:
            self.due, self.looks = self.due + sum(look.due for look in looks), self.looks + 1

    def restart(self) -> None:
        """The data is another now, so what was missing says nothing."""
        self.due, self.looks, self.inputs, self.strange = 0.0, 0, (0, 0.0), 0

    @property
    def lost(self) -> bool:
        """Whether the loop trained on our examples, and has not for some time."""
        return self.overdue and self.looks >= FEWEST_LOOKS and not self.fickle

    @property
    def undecided(self) -> bool:
        """Whether the next step is worth a look."""
        if self.rate < 0.5 or self.fickle:
            return self.found_at is None and 0 < self.due < DUE_ROWS and self.looks < MOST_LOOKS
        return 0 < self.looks < MOST_LOOKS and not self.lost

    @property
    def recognizes(self) -> bool:
        """Whether our examples may still be found in the loop's batches."""
        return self.rate >= 0.5 or (self.due < DUE_ROWS and self.looks < MOST_LOOKS)

    @property
    def scarce(self) -> bool:
        """Whether the model is clearly given too few of our examples as they stand."""
        given, due = self.inputs
        return self.due >= DUE_ROWS or (due > 0 and given <= due - 4 * math.sqrt(due))

    @property
    def diluted(self) -> bool:
        """Whether some batches are from the data, and others cannot be."""
        return bool(self.strange and self.usual)

    @property
    def overdue(self) -> bool:
        """Whether so many of ours have failed to come that it is no chance."""
        return self.due * self.rate >= DUE_ROWS
