"""Whether the loop trains on the measured data, from how often its rows are among our examples.

If we hold m of n examples, a batch of b has b·m/n of them on average. Looks add up until so many
were due that their absence means something.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data.batch import merge
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.loop_check.witness import as_bytes
from sgd_dynamics.tracker.loop_loss import LoopLoss

DUE_ROWS = 16  # None is found by chance once in nine million times.
# Augmentation that hits whole batches at random has come and gone within FEWEST_LOOKS.
FEWEST_LOOKS, MOST_LOOKS = 8, 256
DISTINCT = 0.9  # A tensor with a smaller share of distinct rows does not tell examples apart.


def row_keys(tensor: Tensor) -> Iterator[int]:
    data = as_bytes(tensor)
    width = max(1, len(data) // max(1, len(tensor)))
    return (hash(data[start : start + width]) for start in range(0, len(data), width))


class Index:
    """Finds rows among `examples`, by the first of their tensors that tells them apart.

    `column` is that tensor's place in a batch. If `unique`, no two of its rows are equal.
    """

    def __init__(self, examples: Examples) -> None:
        self.share, runs = len(examples) / examples.population, merge(examples.batches)
        self.column: int | None = None
        whole = len(runs) == 1 and runs[0].divisible
        for column, rows in enumerate(tensors(runs[0].data) if whole else ()):
            self._places = {key: place for place, key in enumerate(row_keys(rows))}
            if len(self._places) >= DISTINCT * len(rows):
                self.column, self._dtype, self._shape = column, rows.dtype, rows.shape[1:]
                self.unique = len(self._places) == len(rows)
                break

    def may_hold(self, tensor: Tensor, rows: int) -> bool:
        """Whether it has so many rows, of the kind that ours are."""
        if self.column is None or tensor.is_sparse or tensor.is_nested or not rows:
            return False
        return (tensor.dtype, tensor.shape) == (self._dtype, (rows, *self._shape))

    def places(self, tensor: Tensor) -> Iterator[int | None]:
        """For each row, the example that holds exactly that row."""
        return map(self._places.get, row_keys(tensor))

    def count(self, tensor: Tensor) -> int:
        return sum(place is not None for place in self.places(tensor))


_INDICES: dict[int, Index] = {}


def index_of(examples: Examples) -> Index:
    if id(examples) not in _INDICES:
        _INDICES[id(examples)] = Index(examples)
        weakref.finalize(examples, _INDICES.pop, id(examples))
    return _INDICES[id(examples)]


class Look(NamedTuple):
    """Of our examples, so many were `due` in one batch, and the model was `given` so many.

    `found` is the most that its inputs or any of the loop's variables had. Either is None if not
    counted. `held` has the first of ours in each variable that could hold them, or −1.
    """

    due: float
    given: int | None
    found: int | None
    held: list[int]

    @classmethod
    def at(
        cls, loss: LoopLoss, rows: int, held: Sequence[Tensor], inputs: Sequence[Tensor] | None
    ) -> "Look | None":
        """Without `inputs`, nothing is counted, which is much quicker."""
        index, setting = index_of(loss.data.examples), loss.setting()
        if setting.replacement or "stream" in setting.scheme:
            return None
        held, given = ([t for t in ts if index.may_hold(t, rows)] for ts in (held, inputs or ()))
        if not (held or given) or (inputs is None and rows >= setting.n):
            return None
        firsts = [next((p for p in index.places(t) if p is not None), -1) for t in held]
        if inputs is None:
            return cls(rows * index.share, None, None, firsts)
        direct = max(map(index.count, given), default=None)
        found = max([direct or 0, *map(index.count, held)])
        return cls(rows * index.share, direct, found, [] if rows >= setting.n else firsts)


@dataclass
class Census:
    """Since ours were last found, at step `found_at`, so many were `due` in so many `looks`.

    `fickle` says that they were once missed and came back. `inputs` and `anywhere` are the counted
    rows and those due, in the model's inputs and in all that the loop holds. `rate` is the second's
    ratio up to the latest find, and is small if the data set augments at random.
    """

    found_at: int | None = None
    due: float = 0.0
    looks: int = 0
    fickle: bool = False
    held: list[int] = field(default_factory=list)
    inputs: tuple[int, float] = (0, 0.0)
    anywhere: tuple[int, float] = (0, 0.0)
    rate: float = 0.0

    def see(self, step: int, looks: Sequence[Look]) -> None:
        """The looks at one step's batches."""
        if not looks:
            return
        for look in looks:
            if look.given is not None:
                self.inputs = self.inputs[0] + look.given, self.inputs[1] + look.due
            if look.found is not None:
                self.anywhere = self.anywhere[0] + look.found, self.anywhere[1] + look.due
        # A variable of a loop that has ended still holds its last batch.
        before, self.held = {-1, *self.held}, [place for look in looks for place in look.held]
        certain = any(look.given or (look.found and not look.held) for look in looks)
        if certain or not before.issuperset(self.held):
            self.fickle |= self._overdue and self.looks < FEWEST_LOOKS
            self.found_at, self.due, self.looks = step, 0.0, 0
            self.rate = min(1, max(0, self.anywhere[0] - 2) / max(1, self.anywhere[1]))
        else:
            self.due, self.looks = self.due + sum(look.due for look in looks), self.looks + 1

    @property
    def lost(self) -> bool:
        """Whether the loop trained on our examples, and has not for some time."""
        return self._overdue and self.looks >= FEWEST_LOOKS and not self.fickle

    @property
    def undecided(self) -> bool:
        """Whether the next step is worth a look."""
        if self.rate < 0.5 or self.fickle:
            return self.found_at is None and 0 < self.due < DUE_ROWS and self.looks < MOST_LOOKS
        return 0 < self.looks < MOST_LOOKS and not self.lost

    @property
    def scarce(self) -> bool:
        """Whether the model is clearly given too few of our examples as they stand."""
        given, due = self.inputs
        return self.due >= DUE_ROWS or (due > 0 and given <= due - 4 * math.sqrt(due))

    @property
    def _overdue(self) -> bool:
        return self.due * self.rate >= DUE_ROWS
