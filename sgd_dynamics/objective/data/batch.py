"""A collated batch that can be cut and joined along its examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.data.trees import (
    is_text_column,
    leaves,
    map_leaves,
    map_tensors,
    tensors,
)


@dataclass(frozen=True)
class Batch:
    """`data` holds `size` examples. It is `divisible` if they run along every first dimension.

    They are `groups` of equal size, for each of which batch norm takes its own statistics.
    """

    data: Any
    size: int
    divisible: bool
    groups: int = 1

    @classmethod
    def of(cls, data: Any, size: int | None = None) -> "Batch":
        """Without `size`, the first dimension of the last tensor, the usual target, gives it."""
        lengths = [len(leaf) for leaf in leaves(data) if _is_column(leaf)]
        if size is None and not lengths:
            raise ValueError(
                f"Cannot count the examples in a batch of type {type(data).__name__}. "
                "Pass a DataLoader, or batches of tensors whose first dimension is the example."
            )
        size = lengths[-1] if size is None else size
        plain = all(_is_column(leaf) or leaf is None for leaf in leaves(data))
        return cls(data, size, plain and set(lengths) == {size})

    def take(self, index: slice | Tensor) -> "Batch":
        def cut(leaf: Any) -> Any:
            if is_text_column(leaf) and isinstance(index, Tensor):
                return [leaf[i] for i in index.tolist()]
            return None if leaf is None else leaf[index]

        size = len(range(self.size)[index]) if isinstance(index, slice) else len(index)
        return Batch(map_leaves(cut, self.data), size, True)

    def split(self, size: int) -> list["Batch"]:
        if not self.divisible or size >= self.size:
            return [self]
        return [self.take(slice(start, start + size)) for start in range(0, self.size, size)]

    def cut(self, pieces: int, unit: int = 1) -> list["Batch"]:
        """Into pieces of whole units, whose sizes differ by at most one unit."""
        if not self.divisible:
            return [self]
        ends = [self.size // unit * piece // pieces * unit for piece in range(pieces + 1)]
        return [self.take(slice(*pair)) for pair in pairwise(ends)]

    def copy(self) -> "Batch":
        return replace(self, data=map_tensors(lambda t: t.detach().clone(), self.data))

    def example_shapes(self) -> list[torch.Size]:
        return [tensor.shape[1:] for tensor in tensors(self.data)]

    def example_elements(self) -> float:
        return max(1, sum(tensor.numel() for tensor in tensors(self.data))) / self.size


def merge(batches: Sequence[Batch]) -> list[Batch]:
    """Join each run of neighbours whose examples have the same shapes."""
    runs: list[list[Batch]] = []
    for batch in batches:
        last = runs[-1][-1] if runs else None
        divisible = last is not None and last.divisible and batch.divisible
        if divisible and last is not None and last.example_shapes() == batch.example_shapes():
            runs[-1].append(batch)
        else:
            runs.append([batch])
    return [run[0] if len(run) == 1 else _concatenate(run) for run in runs]


def _concatenate(batches: list[Batch]) -> Batch:
    def join(*columns: Any) -> Any:
        if is_text_column(columns[0]):
            return [text for column in columns for text in column]
        return None if columns[0] is None else torch.cat(columns)

    data = map_leaves(join, *(batch.data for batch in batches))
    return Batch(data, sum(batch.size for batch in batches), True)


def _is_column(leaf: Any) -> bool:
    return (isinstance(leaf, Tensor) and leaf.dim() > 0) or is_text_column(leaf)
