"""Reads the user's data once, into batches that never change."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.loader import Reading, read_loader
from sgd_dynamics.objective.data.sources import Indexed, Source, permutation
from sgd_dynamics.objective.data.streams import Streamed

ENDLESS = 10**9  # The population of draws without end.
NO_EXAMPLES = "The data holds no examples. Check the data set and its sampler."


@dataclass(frozen=True)
class Examples:
    """Frozen examples, out of a `population`.

    If `given`, the `batches` are the loop's own and differ in size. Otherwise they are runs that
    `groups` cuts into batches of `batch_size`. The variance of a mean over them is `design_effect`
    times that over a uniform draw: above 1 for whole batches of like examples, and infinite for the
    beginning of a stream that drifts. If `mixed`, the loop groups them into batches at random.
    If `augmented`, they are one draw of examples that are others at each reading. With
    `shares_draws`, each batch has a draw of its own, and an example may be in several.
    `recollated` are the same few as they lie in a batch and as they come alone, if that differs.
    """

    batches: Sequence[Batch]
    population: int
    batch_size: int | None
    given: bool = False
    design_effect: float = 1.0
    mixed: bool = False
    augmented: bool = False
    shares_draws: bool = False
    recollated: tuple[Batch, Batch] | None = None

    def __len__(self) -> int:
        return sum(batch.size for batch in self.batches)

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self.batches)

    @classmethod
    def of(cls, groups: Sequence[Batch], population: int, batch_size: int | None) -> "Examples":
        """Examples whose `groups()` are these."""
        if not groups:
            raise ValueError(NO_EXAMPLES)
        *sizes, last = (group.size for group in groups)
        given = batch_size is not None and (set(sizes) - {batch_size} != set() or last > batch_size)
        return cls(list(groups) if given else merge(groups), population, batch_size, given)

    @classmethod
    def read(cls, data: Any, *, batch_size: int | None = None, shuffle: bool = False) -> "Examples":
        """Read a Dataset, a DataLoader, a tuple of tensors, a list of batches or a stream.

        Examples keep their order unless the loader shuffles or `shuffle` is set.
        """
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise ValueError(
                f"batch_size must be a positive whole number or None, not {batch_size!r}."
            )
        if isinstance(data, Examples):
            if batch_size not in (None, data.batch_size):
                data = replace(data, batch_size=batch_size, given=False)
            return data._shuffled() if shuffle else data
        reading = replace(read_loader(data, batch_size), drop_last=False)
        size = reading.batch_size
        # Without a sampler the loop's order is not known, and the stored one is kept.
        shuffles = reading.uniform and reading.sampler is not None
        source = source_of(reading, seed=0, mixed=shuffles)
        groups = source.read(source.choose(None))
        if reading.batch_sampler is not None:
            size = size or usual_size([group.size for group in groups])
        if reading.items == "batches" or reading.batch_sampler is not None:
            groups = groups if batch_size is None else _recut(groups, batch_size)
        examples = cls.of(groups, source.population, size)
        return examples._shuffled() if shuffle else examples

    def groups(self, size: int | None = None) -> list[Batch]:
        """The batches of `batch_size`, or consecutive groups of `size`; without either, all."""
        size = size or self.batch_size
        if self.given and size == self.batch_size:
            return list(self.batches)
        return merge(self.batches) if size is None else _recut(self.batches, size)

    def take(self, indices: Tensor) -> "Examples":
        """The examples at these positions, in this order."""
        runs = merge(self.batches)
        if not all(run.divisible for run in runs):
            raise ValueError(
                "These batches cannot be cut into examples. Collate them into tensors whose first "
                "dimension is the example, and rearrange them in forward=."
            )
        starts = torch.tensor([0, *itertools.accumulate(run.size for run in runs)])
        owners, counts = (torch.bucketize(indices, starts, right=True) - 1).unique_consecutive(
            return_counts=True
        )
        parts = zip(owners.tolist(), indices.split(counts.tolist()), strict=True)
        batches = [runs[i].take(part - starts[i]) for i, part in parts]
        return replace(self, batches=batches, given=False)

    def _shuffled(self) -> "Examples":
        """Batches that cannot be joined into one run keep their order."""
        if not self.given and len(runs := merge(self.batches)) == 1 and runs[0].divisible:
            return replace(self, batches=runs).take(permutation(len(self), seed=0))
        groups = [group for group in self.groups() if group.size]
        return Examples.of(groups, self.population, self.batch_size)


def source_of(
    reading: Reading, seed: int, mixed: bool, device: torch.device | None = None
) -> Source:
    """With `mixed`, batches are drawn anew from single examples where the data allows it."""
    kind: Callable[..., Source] = Streamed if reading.streams else Indexed
    return kind(reading, seed, mixed, device)


def usual_size(sizes: Sequence[int]) -> int:
    """The size of all batches but a short one, or else their mean size."""
    largest = max(sizes, default=1)
    return largest if sizes.count(largest) >= len(sizes) - 1 else round(sum(sizes) / len(sizes))


def _recut(batches: Sequence[Batch], size: int) -> list[Batch]:
    return [group for run in merge(batches) for group in run.split(size)]
