"""Whether the loop trains on the measured data, from how often its rows are among our examples.

If we hold m of n examples, a batch of b has b·m/n of them on average. Looks add up until so many
were due that their absence means something.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data.batch import merge
from sgd_dynamics.objective.data.evenness import row_statistics
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.loop_check.witness import as_bytes
from sgd_dynamics.tracker.loop_loss import LoopLoss

DUE_ROWS = 16  # None is found by chance once in nine million times.
# Augmentation that hits whole batches at random has come and gone within FEWEST_LOOKS.
FEWEST_LOOKS, MOST_LOOKS = 8, 256
KEY_VALUES = 256
DISTINCT = 0.9  # A tensor with a smaller share of distinct rows does not tell examples apart.
MISTAKEN = 0.02  # of the rows that are found


def row_keys(tensor: Tensor) -> Iterator[int]:
    """From at most about KEY_VALUES of each row's values, so that little leaves the device."""
    rows = tensor.detach().reshape(len(tensor), -1) if tensor.numel() else tensor
    data = as_bytes(rows[:, :: rows.shape[1] // KEY_VALUES | 1]) if tensor.numel() else b""
    width = max(1, len(data) // max(1, len(tensor)))
    return (hash(data[start : start + width]) for start in range(0, len(data), width))


class Index:
    """Finds rows among `examples`, by the first of their tensors that tells them apart.

    `column` is that tensor's place in a batch. `twins` are the places whose rows others have too.
    """

    def __init__(self, examples: Examples) -> None:
        self.share, runs = len(examples) / examples.population, merge(examples.batches)
        self.column: int | None = None
        self.twins: set[int] = set()
        self._places: dict[int, int] = {}
        self._tensors = tensors(runs[0].data)
        whole = len(runs) == 1 and runs[0].divisible
        for column, rows in enumerate(tensors(runs[0].data) if whole else ()):
            keys = list(row_keys(rows))
            self._places = {key: place for place, key in enumerate(keys)}
            if len(self._places) >= DISTINCT * len(rows):
                self.column, self._dtype, self._shape = column, rows.dtype, rows.shape[1:]
                self.twins = {self._places[k] for k, count in Counter(keys).items() if count > 1}
                break

    def __len__(self) -> int:
        return len(self._places)

    @property
    def distinct(self) -> list[int]:
        """The places of the examples that have no twin."""
        return sorted(set(self._places.values()) - self.twins)

    @property
    def mistakes_others(self) -> bool:
        """Whether many rows that we do not hold will be taken for ours, as short texts are."""
        return 2 * len(self.twins) * (1 - self.share) > MISTAKEN * len(self) * self.share

    @cached_property
    def deviations(self) -> Tensor:
        """Statistics of each example, centred and in standard deviations."""
        dense = (t for t in self._tensors if t.layout == torch.strided and not t.is_complex())
        table = torch.cat(list(map(row_statistics, dense)), dim=1).double()
        spread = table.std(0) + 1e-4 * table.abs().mean(0)  # Rounding is no spread.
        return ((table - table.mean(0)) / spread).nan_to_num(0)

    @cached_property
    def scores(self) -> Tensor:
        """The same with outliers held in, and their negatives."""
        table = self.deviations.clamp(-3, 3)
        return torch.cat([table - table.mean(0), table.mean(0) - table], dim=1)

    def may_hold(self, tensor: Tensor, rows: int) -> bool:
        """Whether it has so many rows, of the kind that ours are."""
        if self.column is None or tensor.is_sparse or tensor.is_nested or not rows:
            return False
        return (tensor.dtype, tensor.shape) == (self._dtype, (rows, *self._shape))

    def places(self, tensor: Tensor) -> Iterator[int | None]:
        """For each row, the example that holds exactly that row."""
        return map(self._places.get, row_keys(tensor))

    def found(self, tensor: Tensor) -> list[int]:
        return [place for place in self.places(tensor) if place is not None]


_INDICES: dict[int, Index] = {}


def index_of(examples: Examples) -> Index:
    if id(examples) not in _INDICES:
        _INDICES[id(examples)] = Index(examples)
        weakref.finalize(examples, _INDICES.pop, id(examples))
    return _INDICES[id(examples)]


class Look(NamedTuple):
    """Of our examples, so many were `due` in one batch, and the model was `given` so many.

    `given` is None if its inputs were not seen, or are of another kind. `places` are those of ours
    that it was given, or else those in the loop's variables.
    """

    due: float
    given: int | None
    places: list[int]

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
        return cls(rows * index.share, None if direct is None else len(direct), sorted(places))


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

    def see(self, step: int, looks: Sequence[Look], whole: bool) -> None:
        """The looks at one step's batches, which may be the `whole` data and so never change."""
        if not looks:
            return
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
        self.due, self.looks, self.inputs = 0.0, 0, (0, 0.0)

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
    def overdue(self) -> bool:
        """Whether so many of ours have failed to come that it is no chance."""
        return self.due * self.rate >= DUE_ROWS
