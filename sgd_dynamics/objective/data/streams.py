"""Samples a stream over its whole length, on a copy, so that training loses no batch."""

import copy
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgd_dynamics.objective.data.batch import Batch, collated, counted
from sgd_dynamics.objective.data.evenness import DRIFT_PIECES, drifts
from sgd_dynamics.objective.data.generators import set_up
from sgd_dynamics.objective.data.loader import Reading, length_of
from sgd_dynamics.objective.data.private import Copier
from sgd_dynamics.objective.data.seeded_reads import Seeder, on_copy
from sgd_dynamics.objective.data.sources import fitting, spread
from sgd_dynamics.objective.data.trees import cloned, equal
from sgd_dynamics.seeds import numpy_generator

# The reading limit: examples of a stream with a length and of one without, and bytes of either.
MOST_EXAMPLES, MOST_OF_UNKNOWN_LENGTH, MOST_BYTES = 1_000_000, 100_000, 2 * 2**30
# A pass keeps up to this much more than was asked for, so that a larger sample needs no other.
SPARE_EXAMPLES, SPARE_BYTES = 16_384, 2**28
HEAD_BATCHES = 4  # that show whether a stream has changed
_CURE = (
    "Pass the DataLoader or Dataset behind it, a function that returns a new batch at each call, "
    "or a list of batches."
)


class Streamed:
    """An iterable of examples or of batches, a generator, or a function that returns a batch."""

    def __init__(
        self, reading: Reading, seed: int, mixed: bool, device: torch.device | None = None
    ) -> None:
        self._reading, self._seed, self._device = reading, seed, device
        self._single = mixed and reading.items == "example stream"
        copier = Copier()
        # Each pass copies this copy, since training moves the original on.
        self._start = copier((reading.dataset, reading.collate))
        if copier.consumed:
            name, part = type(reading.dataset).__name__, type(copier.consumed[0]).__name__
            raise ValueError(
                f"The data ({name}) reads from a {part} that cannot be copied, so measuring would "
                f"take examples from training. {_CURE}"
            )
        if isinstance(reading.dataset, GeneratorType):
            self._require_the_same_task()
        self.population, self.mixed, self.unread, self.drifting = 0, False, False, False
        self._length: int | None = None  # items in an epoch of a stream that goes round for ever
        self._read = 0  # examples that a pass goes through
        self._kept: list[Batch] = []
        self._capacity = 0.0
        self._head = self._head_of(reading)

    def trial(self, count: int) -> list[Batch]:
        """The first batches that the loop would take."""

        def read(twins: Any, seeder: Seeder) -> list[Batch]:
            size = self._reading.batch_size or 1
            units = list(itertools.islice(self._units(twins[0], seeder, size), count))
            return self._batches(units, twins[1], seeder)

        return on_copy(self._start, read, self._device)

    def two_epochs(self) -> list[list[Batch]]:
        """Of a stream that ends: a pass, and the next under other random numbers."""
        later, size = copy.copy(self), self._reading.batch_size or 1
        later._seed += 1

        def read(twins: Any, seeder: Seeder, turns: list[Streamed]) -> list[list[Batch]]:
            def epoch(one: Streamed) -> list[Batch]:
                units = itertools.islice(one._units(twins[0], seeder, size), self._read)
                return one._batches(list(map(cloned, units)), twins[1], seeder)

            return list(map(epoch, turns))

        first, second = on_copy(self._start, partial(read, turns=[self, later]), self._device)
        if not second:  # A generator is used up by one pass.
            (second,) = on_copy(self._start, partial(read, turns=[later]), self._device)
        return [first, second]

    def choose(self, limit: int | None) -> list[int]:
        wanted = math.inf if limit is None else limit
        if wanted > self._capacity:
            on_copy(self._start, partial(self._sample, wanted=wanted), self._device)
        return list(range(fitting([batch.size for batch in self._kept], wanted)))

    def read(self, numbers: Sequence[int]) -> list[Batch]:
        return [self._kept[number] for number in numbers]

    def renewed(self, reading: Reading) -> "Streamed | None":
        head = self._head_of(reading)
        return self if not head or equal(head, self._head) else None

    def _head_of(self, reading: Reading) -> list[Any]:
        """The first items of the stream as it is now, wherever its random generators stand."""
        copier = Copier()
        start = copier((reading.dataset, reading.collate))
        count = HEAD_BATCHES * (1 if self._ready else reading.batch_size or 1)

        def read(twins: Any, seeder: Seeder) -> list[Any]:
            seeder(self._seed, 4)
            items = list(map(cloned, itertools.islice(_items(twins[0]), count)))
            return items if self._ready or not items else [items, twins[1](cloned(items[:1]))]

        return [] if copier.consumed else on_copy(start, read, self._device)

    def _sample(self, twins: Any, seeder: Seeder, wanted: float) -> None:
        """One pass, which keeps the units of lowest priority: examples if single, else batches."""
        dataset, collate = twins
        if not (first := self.trial(1)):
            return
        size, unit = self._reading.batch_size, 1 if self._single else first[0].size
        length = (items := length_of(dataset)) and items * (unit if self._ready else 1)
        capacity, most = self._limits(first[0], wanted, length)
        heap, count, seen, ended = self._pass(twins, seeder, unit, capacity, most)
        if not ended and length is not None and count >= length and self._length is None:
            self._length = len(dataset)  # It goes round for ever, and its length is an epoch.
            on_copy(self._start, partial(self._sample, wanted=wanted), self._device)
            return
        if wanted == math.inf and not ended:
            raise ValueError(
                f"The stream had not ended after {count:,} examples, so it cannot be measured "
                "whole. Give track a number as examples=, or pass a list of batches."
            )
        by_place = [entry[2] for entry in sorted(heap, key=lambda entry: entry[1])]
        chosen = [entry[2] for entry in sorted(heap, reverse=True)]
        if not ended:
            self.drifting = drifts(self._batches(self._regrouped(by_place, size), collate, seeder))
        # A stream that is wanted whole from the start keeps its own batches, in their order.
        whole = ended and wanted >= count and not self._kept
        units = self._regrouped(by_place if whole else chosen, size, full=not whole)
        self._kept, self.mixed = self._batches(units, collate, seeder), self._single and not whole
        self._capacity = math.inf if ended and len(heap) == seen else capacity
        self.unread, self._read = not ended, count
        dropped = count % size if self._reading.drop_last and size and count > size else 0
        self.population = count - dropped if ended else max(count, length or 0)

    def _limits(self, first: Batch, wanted: float, length: int | None) -> tuple[float, float]:
        """How many examples a pass keeps, and how many it reads."""
        each = first.nbytes / first.size or 1
        needed = max(wanted, DRIFT_PIECES * (1 if first.divisible else first.size))
        capacity = max(needed, min(SPARE_EXAMPLES, SPARE_BYTES / each))
        if self._kept and self.unread:  # A larger sample is one of the same stretch.
            return capacity, self._read
        # A stream may be longer than it says, as when its length counts batches.
        most = min(max(min(length or 0, MOST_EXAMPLES), MOST_OF_UNKNOWN_LENGTH), MOST_BYTES / each)
        if self._length is not None:
            most = max(most, length or 0)
        return capacity, max(most, needed if needed < math.inf else length or 0)

    def _pass(
        self, twins: Any, seeder: Seeder, unit: int, capacity: float, most: float
    ) -> tuple[list[tuple[float, int, Any]], int, int, bool]:
        """The heap of kept units, the numbers of examples and units seen, and if it ended."""
        (dataset, collate), rng = twins, numpy_generator(self._seed)
        heap: list[tuple[float, int, Any]] = []
        start, count, seen = rng.random(), 0, 0
        for items in self._units(dataset, seeder, unit):
            if count >= most:
                return heap, count, seen, False
            count += self._counted([items], collate)[0].size if self._ready else len(items)
            priority = rng.random() if self._single else spread(seen, start)
            if len(heap) * unit < capacity:
                heapq.heappush(heap, (-priority, seen, cloned(items)))
            elif -priority > heap[0][0]:
                heapq.heapreplace(heap, (-priority, seen, cloned(items)))
            seen += 1
        return heap, count, seen, True

    @property
    def _ready(self) -> bool:
        return self._reading.items == "batch stream"

    def _units(self, dataset: Any, seeder: Seeder, size: int) -> Iterator[Any]:
        """Ready batches, or lists of `size` examples."""
        # Its own generators stay as they are, since their first draws may define the task.
        seeder(self._seed, 1, own=False)
        items = itertools.islice(_items(dataset), self._length)
        return items if self._ready else iter(lambda: list(itertools.islice(items, size)), [])

    def _regrouped(self, units: list[Any], size: int | None, full: bool = False) -> list[Any]:
        """Lists of `size` examples. A short one is left out where training has none."""
        if self._ready:
            return units
        if self._single or size is None:
            examples = [example for unit in units for example in unit]
            size = size or len(examples)
            units = [examples[start : start + size] for start in range(0, len(examples), size)]
        if self._reading.drop_last or (full and self._single):
            return [unit for unit in units if len(unit) == size] or units
        return units

    def _batches(self, units: list[Any], collate: Any, seeder: Seeder) -> list[Batch]:
        seeder(self._seed, 2, own=False)
        if self._ready:
            return [batch.copy() for batch in self._counted(units, collate)]
        return collated(units, [len(unit) for unit in units], collate)

    def _counted(self, items: list[Any], collate: Any) -> list[Batch]:
        ready = items if collate is None else list(map(collate, items))
        return counted(ready, self._reading.time_first)

    def _require_the_same_task(self) -> None:
        """Refuse a generator that first draws, say, a teacher's weights: ours would differ."""

        def begun(generator: Any, seeder: Seeder, seed: int) -> dict[str, Any]:
            seeder(seed, own=False)
            next(generator, None)
            return set_up(generator)

        first, second = (
            on_copy(self._start[0], partial(begun, seed=seed), self._device) for seed in range(2)
        )
        for name in sorted(first.keys() & second.keys()):
            if not all(map(np.array_equal, _reals(first[name]), _reals(second[name]))):
                raise ValueError(
                    f"The generator draws `{name}` at random before its loop, so a second run "
                    "would give other data than training gets. Draw it outside the generator."
                )


def _items(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Iterable):
        yield from dataset
    elif isinstance(first := dataset(), Iterator):  # a generator function
        yield from first
    else:
        yield first
        while True:
            yield dataset()


def _reals(value: Any) -> list[Any]:
    """The real numbers in a variable. Whole numbers are mostly an order, which is harmless."""
    if isinstance(value, torch.nn.Module):
        return [array for weight in value.parameters() for array in _reals(weight)]
    if isinstance(value, Tensor) and value.is_floating_point():
        return [value.detach().cpu().float().nan_to_num().numpy()]
    real = isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return [np.nan_to_num(value)] if real else []
