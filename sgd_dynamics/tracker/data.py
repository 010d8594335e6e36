"""The examples that a tracker measures on, and the sizes of the training around them."""

import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.objective import Examples, untouched
from sgd_dynamics.objective.data.batch import merge
from sgd_dynamics.samplers import EpochSampler, Incremental, RandomReshuffle, WithReplacement
from sgd_dynamics.stability import Setting

# More examples are read to confirm an event only as far as they fit in this much memory.
MOST_BYTES = 2 * 2**30
GIVEN_BATCHES = "given batches"
STREAM = "stream of unknown length"
WEIGHTED = "weighted sampling"


class TrainingData:
    """Freezes the measured subset, and works out n, b, k and the scheme from the loader."""

    def __init__(
        self,
        source: Any,
        *,
        examples: int | None,
        batch_size: int | None,
        accumulate: int,
        ranks: int,
        sampler: Any,
        seed: int,
        prepare: Callable[[Any], Any] | None,
        device: torch.device,
        batch_norm: bool,
    ) -> None:
        self._source, self._seed, self._prepare, self._device = source, seed, prepare, device
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, minimum=1)
        if examples is not None:
            examples = whole_number("The number of examples (None for all)", examples, minimum=1)
        self._batch_size, self._batch_norm = batch_size, batch_norm
        self._accumulate, self._ranks = accumulate, ranks
        self._scheme, self._replacement = _scheme(source if sampler is None else sampler)
        self._batches = _length(source) if isinstance(source, DataLoader) else None
        if batch_size is None and isinstance(source, tuple | list | Mapping | Tensor):
            given = Examples.read(source).batches
            self._batch_size, self._batches = max(batch.size for batch in given), len(given)
            self._scheme = GIVEN_BATCHES
        self.examples = self._read(examples)
        if self.examples.batch_size is None:
            raise ValueError(
                f"Cannot tell the batch size from this {type(source).__name__}. "
                "Pass batch_size=, the number of examples in one batch on one rank."
            )
        self.rank_batch_size = self.examples.batch_size * accumulate
        if self.setting("").full_batch and len(self.examples) < self.examples.population:
            self.examples = self._read(None)
        self.rank_batch_size = min(self.rank_batch_size, self.setting("").batch_size)

    def setting(self, optimizer: str) -> Setting:
        """The run's setting, as far as the data tells it."""
        n, batch_size = self.examples.population, self.rank_batch_size * self._ranks
        steps = math.ceil(self._batches / self._accumulate if self._batches else n / batch_size)
        full_batch = batch_size >= n and not self._replacement
        return Setting(
            n=n,
            batch_size=n if full_batch else batch_size,
            steps_per_epoch=steps,
            examples=len(self.examples),
            scheme="full-batch" if full_batch else self._scheme,
            replacement=self._replacement,
            optimizer=optimizer,
            update="unknown",
        )

    def more_examples(self, limit: int) -> Examples:
        """Up to `limit` examples, among them the measured ones."""
        affordable = len(self.examples) * MOST_BYTES // max(self.examples.nbytes, 1)
        return self._read(max(len(self.examples), min(limit, affordable)))

    def _read(self, limit: int | None) -> Examples:
        # Batch sharpness and batch norm take consecutive examples, which must mix as in training.
        shuffle = self._scheme not in (Incremental.name, GIVEN_BATCHES)
        with untouched(self._device):
            examples = Examples.read(
                self._source,
                batch_size=self._batch_size,
                limit=limit,
                seed=self._seed,
                shuffle=shuffle,
            )
            if self._batch_norm:
                examples = self._without_stray_group(examples)
            return examples.transformed(self._prepare, self._device) if self._prepare else examples

    def _without_stray_group(self, examples: Examples) -> Examples:
        """Drop a short last group unless training has one too.

        Batch norm over two or three examples is so curved that it can triple the sharpness.
        """
        *whole, last = examples.groups()
        if not whole or last.size >= (examples.batch_size or 0):
            return examples
        if len(examples) < examples.population:
            return replace(examples, batches=merge(whole))
        # With one step an epoch, counting only its examples would make the run look full-batch.
        if _drops_last(self._source) and len(whole) > self._accumulate * self._ranks:
            return replace(examples, batches=merge(whole), population=len(examples) - last.size)
        return examples


def _drops_last(source: Any) -> bool:
    return getattr(getattr(source, "batch_sampler", None), "drop_last", False)


def _length(loader: DataLoader[Any]) -> int | None:
    """The batches in an epoch on this rank. A stream's own length does not say how it is shared."""
    return None if isinstance(loader.dataset, IterableDataset) else len(loader)


def _scheme(source: Any) -> tuple[str, bool]:
    """The name of the order in which examples come, and whether they are drawn with replacement."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset):
        # Fresh examples without end are independent draws.
        return ("stream", False) if isinstance(dataset, Sized) else (STREAM, True)
    sampler = find_sampler(source)
    if isinstance(sampler, EpochSampler):
        return sampler.name, sampler.replacement
    if isinstance(sampler, WeightedRandomSampler):
        return WEIGHTED, sampler.replacement
    if isinstance(sampler, RandomSampler) and sampler.replacement:
        return WithReplacement.name, True
    if isinstance(sampler, DistributedSampler):
        return RandomReshuffle.name if sampler.shuffle else Incremental.name, False
    if isinstance(sampler, RandomSampler | SubsetRandomSampler):
        return RandomReshuffle.name, False
    if isinstance(sampler, SequentialSampler):
        return Incremental.name, False
    return "order unknown (taken as without replacement)", False


def find_sampler(source: Any) -> Any:
    """The sampler inside a loader, its batch samplers and the frameworks' shards of either."""
    while True:
        shard_of = getattr(getattr(source, "dataset", None), "_sampler", None)
        inner = (getattr(source, "batch_sampler", None), getattr(source, "sampler", None), shard_of)
        found = [candidate for candidate in inner if candidate is not None]
        if not found:
            return source
        source = found[0]
