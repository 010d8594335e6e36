"""Finds rows among the measured examples, by their values."""

import weakref
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data.batch import merge
from sgd_dynamics.objective.data.evenness import row_statistics
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.loop_check.calls import as_bytes

KEY_VALUES = 256
DISTINCT = 0.9  # A tensor with a smaller share of distinct rows does not tell examples apart.
MISTAKEN = 0.02  # of the rows that are found


def row_keys(tensor: Tensor, values: int = KEY_VALUES) -> Iterator[int]:
    """From at most about so many of each row's values, so that little leaves the device.

    A sparse tensor has none.
    """
    if tensor.layout != torch.strided:
        return iter(())
    rows = tensor.detach().reshape(len(tensor), -1) if tensor.numel() else tensor
    data = as_bytes(rows[:, :: rows.shape[1] // values | 1]) if tensor.numel() else b""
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
    def rows(self) -> Tensor:
        assert self.column is not None
        return self._tensors[self.column]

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
        if self.column is None or tensor.layout != torch.strided or tensor.is_nested or not rows:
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
