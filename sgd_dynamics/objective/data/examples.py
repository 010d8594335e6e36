"""Reads the user's data once, into batches that never change."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.coverage import coverage, rehearse
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.isolation import private_streams, restored, seed_streams, untouched


@dataclass(frozen=True)
class Examples:
    """Frozen examples, out of a `population`, in the batches in which they were read."""

    batches: Sequence[Batch]
    population: int
    batch_size: int | None

    def __len__(self) -> int:
        return sum(batch.size for batch in self.batches)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for batch in self.batches for tensor in tensors(batch.data))

    def transformed(
        self, transform: Callable[[Any], Any], device: torch.device | None = None
    ) -> "Examples":
        """With `transform` applied once to each group, under a fixed seed."""
        with untouched(device):
            seed_streams(0, device)
            groups = self.groups()
            batches = [
                Batch.of(transform(group.copy().data), group.size).copy() for group in groups
            ]
        return replace(self, batches=merge(batches))

    @classmethod
    def read(
        cls,
        data: Any,
        *,
        batch_size: int | None = None,
        limit: int | None = None,
        seed: int = 0,
        shuffle: bool = False,
    ) -> "Examples":
        """Read a Dataset, a DataLoader, a tuple of tensors or a list of batches.

        `limit` takes a random subset, and a larger limit contains a smaller one; of a stream it
        takes the beginning. Examples keep their order unless the loader shuffles, `shuffle` is set
        or some are left out: sorted data would give batch norm groups that training never sees.
        """
        for name, value in (("batch_size", batch_size), ("The number of examples", limit)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a positive whole number or None, not {value!r}.")
        if isinstance(data, Examples):
            examples = replace(data, batch_size=batch_size or data.batch_size)
            return examples._sample(limit, seed, shuffle)
        owners = (data.dataset, data.collate_fn) if isinstance(data, DataLoader) else (data,)
        with untouched(), restored(private_streams(*owners)):
            seed_streams(seed)
            if isinstance(data, tuple | list | Mapping | Tensor):
                examples = _from_batches(_as_batches(data), batch_size)._sample(
                    limit, seed, shuffle
                )
                examples = replace(examples, batches=[batch.copy() for batch in examples.batches])
            else:
                examples = _from_loader(_as_loader(data), batch_size, limit, seed, shuffle)
        if len(examples) == 0:
            raise ValueError("The data holds no examples. Check the data set and its sampler.")
        return examples

    def groups(self, size: int | None = None) -> list[Batch]:
        """Consecutive groups of `size` or else `batch_size` examples; without either, all."""
        size = size or self.batch_size
        if size is None:
            return merge(self.batches)
        return [group for run in merge(self.batches) for group in run.split(size)]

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
        return replace(self, batches=[runs[i].take(part - starts[i]) for i, part in parts])

    def _sample(self, limit: int | None, seed: int, shuffle: bool) -> "Examples":
        n = len(self)
        if len(runs := merge(self.batches)) == 1 and runs[0].divisible:
            if not shuffle and (limit is None or limit >= n):
                return self
            return replace(self, batches=runs).take(_permutation(n, seed)[:limit])
        if limit is None or limit >= n:
            return self
        shuffled = (self.batches[i] for i in _permutation(len(self.batches), seed).tolist())
        return replace(self, batches=_at_least(limit, shuffled))


def _permutation(n: int, seed: int) -> Tensor:
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed), device="cpu")


def _at_least(limit: int | None, batches: Iterable[Batch]) -> list[Batch]:
    taken, count = [], 0
    for batch in batches:
        taken.append(batch)
        count += batch.size
        if limit is not None and count >= limit:
            break
    return taken


def _as_batches(data: Any) -> list[Batch]:
    if isinstance(data, Mapping | Tensor):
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
    if isinstance(first[-1], int | float) or getattr(first[-1], "ndim", None) == 0:
        raise ValueError("This is a list of examples, not of batches. Wrap it in a DataLoader.")
    return [Batch.of(item) for item in data]


def _from_batches(batches: list[Batch], batch_size: int | None) -> Examples:
    batches = [batch for batch in batches if batch.size > 0]
    return Examples(batches, sum(batch.size for batch in batches), batch_size)


def _as_loader(data: Any) -> DataLoader[Any]:
    if isinstance(data, DataLoader):
        return data
    if not isinstance(data, IterableDataset) and not hasattr(data, "__getitem__"):
        raise TypeError(
            f"Cannot read data of type {type(data).__name__}. "
            "Pass a Dataset, a DataLoader, a tuple of tensors (x, y) or a list of batches."
        )
    return _WholeDataset(data)


class _WholeDataset(DataLoader[Any]):
    """Stands for a data set that came without a loader, and so without a batch size."""


def _from_loader(
    loader: DataLoader[Any], batch_size: int | None, limit: int | None, seed: int, shuffle: bool
) -> Examples:
    dataset: Any = loader.dataset
    bare = isinstance(loader, _WholeDataset)
    if isinstance(dataset, IterableDataset):
        return _from_stream(loader, batch_size or (None if bare else loader.batch_size), limit)
    if loader.batch_sampler is None:  # each item of the data set is a batch already
        items = (loader.collate_fn(dataset[key]) for key in rehearse(loader.sampler, dataset))
        examples = _from_batches([Batch.of(item).copy() for item in items], batch_size)
        return examples._sample(limit, seed, shuffle)
    indices, shuffles, loader_batch_size = coverage(loader)
    population = len(indices)
    batch_size = batch_size or (None if bare else loader_batch_size)
    if shuffle or shuffles or (limit is not None and limit < population):
        indices = indices[_permutation(population, seed)[:limit]]
    if population == 0:
        return Examples([], 0, batch_size)
    if type(dataset) is TensorDataset and loader.collate_fn is default_collate:
        batch = Batch.of([tensor.detach()[indices] for tensor in dataset.tensors])
        return Examples([batch], population, batch_size)
    parts = indices.split(batch_size or population)
    samples = (_fetch(dataset, part.tolist()) for part in parts)
    return Examples(_collate(samples, loader.collate_fn), population, batch_size)


def _fetch(dataset: Any, indices: list[int]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def _collate(groups: Iterable[Any], collate: Callable[[Any], Any]) -> list[Batch]:
    batches = []
    for samples in groups:
        batches.append(Batch.of(collate(samples), len(samples)).copy())
    # A time-first batch looks divisible when it happens to be square, so ask for another size.
    if batches and isinstance(samples, list):
        few = samples[:1] * (3 if len(samples) == 2 else 2)
        if not all(batch.divisible for batch in [*batches, Batch.of(collate(few), len(few))]):
            return [replace(batch, divisible=False) for batch in batches]
    return merge(batches)


def _from_stream(loader: DataLoader[Any], batch_size: int | None, limit: int | None) -> Examples:
    dataset: Any = loader.dataset
    if limit is None and not isinstance(dataset, Sized):
        raise ValueError(
            f"{type(dataset).__name__} is a stream without a length, which may never end. "
            "Give it a __len__, or pass a list of its batches."
        )
    try:
        stream = iter(copy.deepcopy(dataset))
    except TypeError as error:
        raise ValueError(
            f"{type(dataset).__name__} cannot be copied ({error}), and reading it would take "
            "examples from training. Pass a list of batches to measure on."
        ) from error
    if loader.batch_size is None:
        batches = _at_least(limit, (Batch.of(loader.collate_fn(item)).copy() for item in stream))
        return _from_batches(batches, batch_size)
    samples = list(itertools.islice(stream, limit))
    size = batch_size or max(1, len(samples))
    groups = (samples[start : start + size] for start in range(0, len(samples), size))
    population = len(dataset) if isinstance(dataset, Sized) else len(samples)
    return Examples(_collate(groups, loader.collate_fn), population, batch_size)
