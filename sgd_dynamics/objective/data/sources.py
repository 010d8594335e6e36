"""Chooses and reads batches from data that has an index."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from sgd_dynamics.objective.data.batch import Batch, collated, counted
from sgd_dynamics.objective.data.loader import Reading
from sgd_dynamics.objective.data.seeded_reads import Seeder, on_copy
from sgd_dynamics.objective.data.trees import equal, leaves
from sgd_dynamics.seeds import numpy_generator

GOLDEN = (math.sqrt(5) - 1) / 2


class Source(Protocol):
    """The batches of the data, each under a number. `population` counts examples.

    If `mixed`, a batch is a uniform draw of examples. Otherwise it is one that the loop takes.
    `unread` is true of a stream that goes on past the reading limit, and `drifting` if it changes.
    """

    population: int
    mixed: bool
    unread: bool
    drifting: bool

    def choose(self, limit: int | None) -> list[int]:
        """Whole batches of up to `limit` examples, at least one. A larger limit adds to them."""

    def read(self, numbers: Sequence[int]) -> list[Batch]: ...

    def trial(self, count: int) -> list[Batch]:
        """Up to `count` batches, found quickly."""

    def renewed(self, reading: Reading) -> "Source | None":
        """One that reads the same batches from the data as it is now. None if they are others."""


def spread(number: Any, start: float) -> Any:
    """A priority in [0, 1) for each number. Those below any bound are spread evenly over all."""
    return (start + number * GOLDEN) % 1


def fitting(sizes: Sequence[int], limit: float) -> int:
    """How many of the first batches hold at most `limit` examples; at least one."""
    return min(len(sizes), max(1, sum(end <= limit for end in accumulate(sizes))))


def permutation(n: int, seed: int) -> Tensor:
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed), device="cpu")


def _stored(reading: Reading) -> list[tuple[int, ...]]:
    """Which of the user's objects each batch of a list holds."""
    listed = reading.dataset if reading.items == "batches" and reading.collate is None else ()
    return [tuple(map(id, leaves(batch.data))) for batch in listed]


class Indexed:
    """A data set, tensors or a list of batches."""

    unread = drifting = False

    def __init__(
        self, reading: Reading, seed: int, mixed: bool, device: torch.device | None = None
    ) -> None:
        self._reading, self._seed, self._device = reading, seed, device
        self.mixed = False
        self._ready: list[Batch] | None = None
        epoch = reading.epoch(seed)
        self._plan: Any = self._plan_of(reading) if reading.epochs > 1 else epoch
        if reading.items == "batches":
            self._ready = self._ready_batches(epoch)
            self.sizes = [batch.size for batch in self._ready]
            self.population = sum(self.sizes)
            return
        if isinstance(epoch, Tensor):
            self._parts = self._cut(epoch, mixed)
            # The examples that drop_last leaves out are trained on only if the order changes.
            self.population = len(epoch) if reading.uniform else sum(map(len, self._parts))
        else:
            self._parts, self.population = epoch, sum(map(len, epoch))
        self.sizes = [len(part) for part in self._parts]

    def choose(self, limit: int | None) -> list[int]:
        order = list(range(len(self.sizes)))
        if limit is None or limit >= sum(self.sizes):
            return order
        if not self.mixed:
            start = numpy_generator(self._seed).random()
            order = spread(torch.arange(len(order), dtype=torch.float64), start).argsort().tolist()
        return order[: fitting([self.sizes[number] for number in order], limit)]

    def renewed(self, reading: Reading) -> "Indexed | None":
        if not equal(self._plan, self._plan_of(reading)):
            return None
        other = copy.copy(self)
        now, before = _stored(reading), _stored(self._reading)
        reordered = now != before and sorted(now) == sorted(before)
        other._reading, other._ready = self._reading if reordered else reading, None
        return other

    def read(self, numbers: Sequence[int]) -> list[Batch]:
        reading, dataset = self._reading, self._reading.dataset
        if self._ready is not None:
            return [self._ready[number].copy() for number in numbers]
        if reading.items == "batches":
            return self._ready_batches(self._plan[list(numbers)])
        if type(dataset) is TensorDataset and reading.collate is default_collate:
            dataset = Batch.of(list(dataset.tensors))
        if isinstance(dataset, Batch):
            with torch.no_grad():
                return [dataset.take(self._parts[number]) for number in numbers]

        def fetch(twins: tuple[Any, Callable[[Any], Any]], seeder: Seeder) -> list[Batch]:
            dataset, collate = twins

            def samples(number: int) -> Any:
                seeder(self._seed, 1, number)
                indices = self._parts[number].tolist()
                if reading.items == "lists":
                    return Batch.of(collate(dataset[indices]), len(indices)).copy()
                if getattr(dataset, "__getitems__", None):
                    return dataset.__getitems__(indices)
                return [dataset[index] for index in indices]

            groups = map(samples, numbers)
            if reading.items == "lists":
                return list(groups)
            return collated(groups, [self.sizes[number] for number in numbers], collate)

        return on_copy((dataset, reading.collate), fetch, self._device)

    def reseeded(self) -> "Indexed":
        """The same examples, under another draw of whatever is random in reading them."""
        other = copy.copy(self)
        other._seed += 1
        other._ready = None if self._reading.collate else self._ready
        return other

    def halves(self) -> list[Batch]:
        """A batch of examples from the first batch and the last, and then each half alone."""
        half = math.ceil(self.sizes[0] / 2)
        parts = [self._parts[0][:half], self._parts[-1][:half]]
        return self._read_parts([torch.cat(parts), *parts])

    def firsts(self, size: int, count: int) -> list[Batch]:
        """The first examples as a batch, read so many times."""
        if self._reading.items == "batches":
            (first,) = self.read([0])
            return [first.take(slice(size)) if size < first.size else first] * count
        return self._read_parts([self._parts[0][:size]] * count)

    def _read_parts(self, parts: list[Tensor]) -> list[Batch]:
        other = copy.copy(self)
        other._parts, other.sizes = parts, list(map(len, parts))
        return other.read(range(len(parts)))

    def trial(self, count: int) -> list[Batch]:
        return self.read(self.choose(count * max(self.sizes, default=1))[:count])

    def _plan_of(self, reading: Reading) -> Any:
        return replace(reading, epochs=1).epoch(self._seed)

    def _cut(self, order: Tensor, mixed: bool) -> list[Tensor]:
        reading, n = self._reading, len(order)
        size = reading.batch_size or max(n, 1)
        unit = size * (1 if mixed else reading.stride)
        kept = n // unit * unit if reading.drop_last and n >= unit else n
        # One batch of everything keeps its order: a graph's nodes must match its edges.
        self.mixed = mixed and size < n
        if self.mixed:
            order = order if reading.uniform else order[:kept].sort().values
            return list(order[permutation(len(order), self._seed)][:kept].split(size))
        ranks = reading.stride if size < n else 1
        steps = order[:kept].split(size * ranks)
        return [step[rank::ranks] for step in steps for rank in range(min(ranks, len(step)))]

    def _ready_batches(self, epoch: Any) -> list[Batch]:
        """Every batch is read, since only then is the number of examples known."""
        reading = self._reading
        if reading.collate is None:
            return [reading.dataset[index] for index in epoch.tolist()]

        def fetch(twins: tuple[Any, Callable[[Any], Any]], seeder: Seeder) -> list[Batch]:
            def one(index: int) -> Any:
                seeder(self._seed, 1, index)
                return twins[1](twins[0][index])

            return counted(list(map(one, epoch.tolist())), reading.time_first)

        batches = on_copy((reading.dataset, reading.collate), fetch, self._device)
        return [batch for batch in batches if batch.size]
