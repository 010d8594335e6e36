"""A collated batch that can be cut and joined along its examples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from sgd_dynamics.objective.data.trees import (
    cloned,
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
        """Without `size`, a list with an entry for each example gives it, or else the first
        dimension of a tensor of images, or else of the last tensor, the usual target.
        """
        if entries := _entries(data):
            return cls(data, size or entries, False)
        columns = [leaf for leaf in leaves(data) if _is_column(leaf)]
        if size is None and not columns:
            raise ValueError(
                f"Cannot count the examples in a batch of type {type(data).__name__}. "
                "Pass a DataLoader, or batches of tensors whose first dimension is the example."
            )
        if size is None:
            size = len(next((c for c in columns if getattr(c, "ndim", 1) >= 4), columns[-1]))
        plain = all(_is_column(leaf) or leaf is None for leaf in leaves(data))
        return cls(data, size, plain and set(map(len, columns)) == {size})

    def counting(self, size: int) -> "Batch":
        """With `size` as the number of examples, if the count was a guess that `size` corrects."""
        lengths = [len(leaf) for leaf in leaves(self.data) if _is_column(leaf)]
        return replace(self, size=size) if size in lengths else self

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors(self.data))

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
        last = runs[-1][-1] if runs and batch.divisible else None
        if last is not None and last.divisible and last.example_shapes() == batch.example_shapes():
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


def counted(items: Sequence[Any], time_first: bool = False) -> list[Batch]:
    """Ready batches of one kind. If one cannot be cut, others only look as if they could."""
    if time_first:
        tables = (next(t for t in tensors(item) if t.dim() > 1) for item in items)
        return [Batch(item, t.shape[1], False) for item, t in zip(items, tables, strict=True)]
    batches = [Batch.of(item) for item in items]
    if all(batch.divisible for batch in batches):
        return batches
    lengths = [[len(leaf) for leaf in leaves(item) if _is_column(leaf)] for item in items]
    if not any(map(_entries, items)) and len(set(map(len, lengths))) == 1:
        # Until the last batch, examples vary less in number than boxes or edges do.
        kinds = [len(set(column[:-1])) for column in zip(*lengths, strict=True)]
        if len({batch.size for batch in batches[:-1]}) > min(kinds):
            column = kinds.index(min(kinds))
            batches = [
                replace(b, size=row[column]) for b, row in zip(batches, lengths, strict=True)
            ]
    return [replace(batch, divisible=False) for batch in batches]


def collated(
    groups: Iterable[Any], sizes: Sequence[int], collate: Callable[[Any], Any]
) -> list[Batch]:
    """A batch from each list of samples. The user's collator gets copies, which it may change."""
    batches, samples = [], None
    for samples, size in zip(groups, sizes, strict=True):
        given = samples if collate is default_collate else cloned(samples)
        batches.append(Batch.of(collate(given), size).copy())
    divisible = all(batch.divisible for batch in batches)
    if divisible and isinstance(samples, list):
        divisible = _collates_by_rows(samples[0], 3 if len(samples) == 2 else 2, collate)
    return batches if divisible else [replace(batch, divisible=False) for batch in batches]


def _collates_by_rows(sample: Any, size: int, collate: Callable[[Any], Any]) -> bool:
    """Whether copies of one sample give one row each, and no row holds its own number.

    A time-first batch may be square by chance, and a table of boxes that names their images may
    have one box for each.
    """
    first, second = (Batch.of(collate(cloned([sample] * size)), size) for _ in range(2))
    if not first.divisible or first.example_shapes() != second.example_shapes():
        return first.divisible
    rows = torch.arange(size)
    return not any(
        a.equal(b) and bool((a.reshape(size, -1).T.cpu() == rows).all(1).any())
        for a, b in zip(tensors(first.data), tensors(second.data), strict=True)
    )


def as_batches(data: Any) -> list[Batch]:
    """One batch or several, from a tuple, a list, a mapping or a tensor."""
    if isinstance(data, Mapping | Tensor) or _entries(data):
        return [Batch.of(data)]
    loose = [item for item in data if isinstance(item, Tensor)]
    # A loader's batch is a list too, but its tensors mostly differ in kind.
    kinds = {(tensor.shape[1:], tensor.dtype) for tensor in loose}
    alike = isinstance(data, list) and len(loose) == len(data) and len(kinds) == 1
    if loose and not alike:
        return [Batch.of(data)]
    if alike and len(data) == 2:
        raise ValueError(
            "A list of two like tensors may be one batch or two. "
            "Pass the tuple (x, y) for one batch, or a DataLoader for two."
        )
    first = data[0] if data and isinstance(data[0], tuple | list) else [None]
    parts = [item for item in first if isinstance(item, Tensor) and item.dim()]
    # As (x, y, task). One example's (tokens, mask, label) has only flat tensors.
    tagged = len(parts) > 1 and len(set(map(len, parts))) == 1 and parts[0].dim() > 1
    if not tagged and (isinstance(first[-1], int | float) or getattr(first[-1], "ndim", None) == 0):
        raise ValueError("This is a list of examples, not of batches. Wrap it in a DataLoader.")
    return counted(data)


def _entries(data: Any) -> int:
    """The examples in a batch such as (images, [a dict for each image]); 0 for any other."""
    parts = list(data.values()) if isinstance(data, Mapping) else data
    if not (isinstance(parts, tuple | list) and parts):
        return 0
    lists = [part for part in parts if isinstance(part, tuple | list) and part]
    dicts = [part for part in lists if all(isinstance(item, Mapping) for item in part)]
    others = [part for part in parts if isinstance(part, tuple | list) or _is_column(part)]
    agree = len(others) == len(parts) and len(set(map(len, others))) == 1
    return len(dicts[0]) if dicts and agree and len(dicts) < len(parts) else 0


def _is_column(leaf: Any) -> bool:
    dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
    return (dense and leaf.dim() > 0) or is_text_column(leaf)
