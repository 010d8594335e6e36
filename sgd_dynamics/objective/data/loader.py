"""The one reading of a loader: which examples it covers, in what order, and how many make a batch.

Nothing here advances the loader or reads an example.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from sgd_dynamics.objective.data.batch import Batch, as_batches, merge
from sgd_dynamics.objective.data.seeded_reads import Seeder, on_copy
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.data.workers import as_workers_read
from sgd_dynamics.samplers import EpochSampler, Incremental, RandomReshuffle, WithReplacement
from sgd_dynamics.samplers.nesting import nesting
from sgd_dynamics.samplers.passes import Passes

GIVEN_BATCHES = "given batches"
STREAM = "stream"
WEIGHTED = "weighted sampling"
UNKNOWN_ORDER = "order unknown (taken as without replacement)"
# So many draws stand for a sampler whose epochs have less than this share of examples in common.
DRAWS, SHARED = 100_000, 0.9
# The libraries whose samplers are known. A subclass with its own `__iter__` may do anything.
_KNOWN = ("torch.utils.data.", "torchdata.", "accelerate.", "lightning.", "lightning_fabric.")
_TORCHDATA_SHUFFLE = "torchdata.stateful_dataloader.sampler", "RandomSampler"


@dataclass(frozen=True)
class Reading:
    """What a loop gets from its data. Sizes are those of one rank.

    `items` says how `dataset` is read: by the index of an example, by a list of indices, by the
    index of a whole batch, or as a stream of examples or of batches. A `Batch` holds all examples.
    """

    dataset: Any
    items: Literal["examples", "lists", "batches", "example stream", "batch stream"]
    collate: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    drop_last: bool = False
    # The innermost sampler, and a batch sampler of the user's own. None is the stored order.
    sampler: Any = None
    batch_sampler: Any = None
    scheme: str = UNKNOWN_ORDER
    replacement: bool = False
    # Whether each batch is a uniformly random draw, so that any such draw is as good as the loop's.
    uniform: bool = False
    length: int | None = None  # batches in an epoch
    ranks: int = 1  # that share out this very data set
    stride: int = 1  # A rank takes every so many-th index of the order.
    accumulate: int | None = None
    first: int | None = None  # the batches that every epoch stops after, if always the same ones
    time_first: bool = False  # The examples of ready batches run along the second dimension.
    epochs: int = 1  # that together stand for a sampler that draws other examples in each

    @property
    def streams(self) -> bool:
        return self.items in ("example stream", "batch stream")

    @property
    def repeats(self) -> bool:
        """Whether every epoch has the same order."""
        return self.scheme == Incremental.name or (
            isinstance(self.sampler, EpochSampler)
            and self.sampler.is_described()
            and self.sampler.source(0) == self.sampler.source(1) == self.sampler.source(2)
        )

    def stopping_after(self, batches: int) -> "Reading":
        """For a loop that starts the loader anew after so many batches, or at its end."""
        stops = self.repeats and self.length is not None and batches < self.length
        shortened = replace(self, length=batches)
        return replace(shortened, first=batches, uniform=False) if stops else shortened

    def with_many_draws(self, seed: int) -> "Reading":
        """If each epoch is another draw of examples, one epoch is a sample and not the data."""
        if self.scheme not in (WEIGHTED, UNKNOWN_ORDER) or self.items not in ("examples", "lists"):
            return self
        if self.uniform or self.length is None:
            return self
        both = replace(self, epochs=2).epoch(seed)
        indices = both if isinstance(both, Tensor) else torch.cat(both)
        size = len(indices) // 2
        shared = torch.isin(indices[:size], indices[size:]).sum()
        if not size or not (self.replacement or shared < SHARED * size):
            return self
        return replace(self, epochs=max(2, -(-DRAWS // size)), replacement=True)

    def epoch(self, seed: int) -> Tensor | list[Tensor]:
        """One epoch's indices over all ranks: in batches, if the user's batch sampler cuts them."""
        sampler, data = self.sampler, self.dataset
        if self.batch_sampler is not None:
            drawn = _rehearsed(self.batch_sampler, self.dataset, seed, self.epochs)
            return [torch.tensor([int(index) for index in batch]) for batch in drawn]
        if isinstance(sampler, EpochSampler):
            order = torch.arange(sampler.n) if self.uniform else sampler.order(0)[: sampler.n]
        elif _is_plain(sampler, SubsetRandomSampler):
            order = torch.as_tensor(sampler.indices)
        elif sampler is None:
            order = torch.arange(data.size if isinstance(data, Batch) else len(data))
        elif _is_plain(sampler, DistributedSampler):
            order = torch.arange(len(sampler.dataset))
        elif _shuffles(sampler) or _is_plain(sampler, SequentialSampler):
            order = torch.arange(len(sampler.data_source))
        else:  # Under a weighted sampler, the repeats among the draws stand for the weights.
            order = torch.tensor([int(i) for i in _rehearsed(sampler, data, seed, self.epochs)])
        size = self.batch_size if self.items != "batches" else 1
        return order[: self.first * (size or 1) * self.ranks] if self.first else order


def read_loader(data: Any, batch_size: int | None = None, sampler: Any = None) -> Reading:
    """`batch_size` and `sampler` are those of a loop that cuts its own batches."""
    if isinstance(data, Reading):
        reading = data
    elif isinstance(data, DataLoader):
        reading = _of_loader(data)
    elif isinstance(data, tuple | list | Mapping | Tensor):
        reading = read_batches(as_batches(data), batch_size)
    elif isinstance(data, IterableDataset) and not _is_web_loader(data):
        reading = Reading(data, "example stream", default_collate, scheme=STREAM)
    elif hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        reading = Reading(data, "examples", default_collate, uniform=True)
    elif isinstance(data, Iterable) or callable(data):
        _require_no_arguments(data)
        reading = Reading(data, "batch stream", scheme=STREAM)
    else:
        raise TypeError(
            f"Cannot read data of type {type(data).__name__}. Pass a Dataset, a DataLoader, "
            "a tuple of tensors (x, y), a list of batches, or a function that returns a batch."
        )
    if sampler is not None:
        scheme, replacement, uniform = _order(nesting(sampler)[-1])
        reading = replace(reading, scheme=scheme, replacement=replacement, uniform=uniform)
    return replace(reading, batch_size=batch_size or reading.batch_size)


def read_batches(batches: list[Batch], batch_size: int | None) -> Reading:
    """Batches in memory stay as they are, unless `batch_size` asks for others."""
    batches = [batch for batch in batches if batch.size > 0]
    if batch_size not in (None, max((batch.size for batch in batches), default=None)):
        if len(runs := merge(batches)) == 1 and runs[0].divisible:
            return Reading(runs[0], "examples", uniform=True)
        shapes = {tuple(t.shape for t in tensors(batch.data)) for batch in batches[:16]}
        sizes = (size for one in shapes for shape in one for size in shape)
        if batch_size and len(shapes) == 1 < len(batches) and all(s % batch_size for s in sizes):
            raise ValueError(
                f"The list's items do not hold {batch_size} examples each. If they are single "
                "examples, wrap the list in a DataLoader."
            )
        batches = [batch.counting(batch_size) for batch in batches]
    return Reading(batches, "batches", scheme=GIVEN_BATCHES, length=len(batches))


def _of_loader(loader: Any) -> Reading:
    accumulate = getattr(getattr(loader, "gradient_state", None), "num_steps", None)
    # Accelerate deals out whole batches or, with split_batches, parts of each.
    dealer = loader if hasattr(loader, "split_batches") else None
    ranks = dealer.state.num_processes if dealer is not None else 1
    parts = ranks if dealer is not None and dealer.split_batches else 1
    reading = Reading(loader.dataset, "examples", loader.collate_fn, accumulate=accumulate)
    if isinstance(dataset := loader.dataset, IterableDataset):
        if type(dataset).__module__.startswith("accelerate."):
            dataset, ranks = loader.dataset.dataset, loader.dataset.num_processes
        size = loader.batch_size and loader.batch_size // parts
        dataset = as_workers_read(dataset, loader)
        reading = replace(reading, dataset=dataset, batch_size=size, drop_last=loader.drop_last)
        reading = replace(reading, scheme=STREAM, ranks=ranks)
        return replace(reading, items="example stream" if size else "batch stream")
    *wrappers, sampler = layers = nesting(loader)[1:]
    for layer in layers:
        ranks *= getattr(layer, "num_processes", 1)
        parts *= layer.num_processes if getattr(layer, "split_batches", False) else 1
    # Any other sampler that shards is run, and gives this rank's examples alone.
    shards = (x for x in layers if isinstance(x, EpochSampler) or _is_plain(x, DistributedSampler))
    stride = max((shard.num_replicas for shard in shards), default=1) if ranks == 1 else 1
    scheme, replacement, uniform = _order(sampler)
    reshuffles = any(_is_plain(w, DistributedSampler) and w.shuffle for w in wrappers)
    if reshuffles and not replacement and scheme != WEIGHTED:  # Lightning's shard of any sampler
        scheme, uniform = RandomReshuffle.name, True
    reading = replace(reading, sampler=sampler, scheme=scheme, replacement=replacement)
    reading = replace(reading, uniform=uniform, length=_length(loader))
    reading = replace(reading, ranks=ranks * stride, stride=stride)
    cutters = [layer for layer in layers if isinstance(layer, BatchSampler)]
    if loader.batch_sampler is None:
        reading = replace(reading, items="lists" if cutters else "batches")
        if not cutters:
            return reading
    plain = list(takewhile(lambda layer: _is_plain(layer, BatchSampler), layers))
    own = layers[len(plain)]
    if not plain or type(plain[-1]).__module__.startswith("accelerate."):
        return replace(reading, batch_sampler=own, uniform=False, ranks=ranks, stride=1)
    if not _is_plain(own, DistributedSampler) and own is not sampler:
        # It may filter what it wraps.
        reading = replace(reading, sampler=own, uniform=False, ranks=ranks, stride=1)
    size, drops = plain[-1].batch_size // parts, plain[-1].drop_last
    if drops and reading.repeats and len(dataset) % (size * reading.ranks):
        reading = replace(reading, uniform=False)  # The same examples are left out every time.
    return replace(reading, batch_size=size, drop_last=drops)


def _is_web_loader(data: Any) -> bool:
    """WebDataset's loader is a data set by its class, but it gives batches."""
    return any(kind.__name__ == "WebLoader" for kind in type(data).__mro__)


def _is_plain(layer: Any, kind: Any) -> bool:
    return isinstance(layer, kind) and type(layer).__iter__.__module__.startswith(_KNOWN)


def length_of(dataset: Any) -> int | None:
    """A `ChainDataset` offers a length even if its parts have none."""
    length = operator.length_hint(dataset, -1) if isinstance(dataset, Sized) else -1
    return None if length < 0 else length


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        raise ValueError(
            "The loader's sampler has no length, so its epoch cannot be read. "
            "Pass the Dataset with batch_size= if it draws evenly, or else a list of its batches."
        ) from None


def _order(sampler: Any) -> tuple[str, bool, bool]:
    """The scheme's name, whether it draws with replacement, and whether its batches are uniform."""
    if isinstance(sampler, EpochSampler):
        uniform = sampler.is_described() and not isinstance(sampler, Incremental)
        return sampler.name, sampler.replacement, uniform
    if isinstance(sampler, WeightedRandomSampler):
        return WEIGHTED, sampler.replacement, False
    if _shuffles(sampler) and sampler.replacement:
        return WithReplacement.name, True, True
    sharded = _is_plain(sampler, DistributedSampler)
    if (
        _shuffles(sampler)
        or _is_plain(sampler, SubsetRandomSampler)
        or (sharded and sampler.shuffle)
    ):
        return RandomReshuffle.name, False, True
    if sharded or _is_plain(sampler, SequentialSampler):
        return Incremental.name, False, False
    return UNKNOWN_ORDER, False, False


def _shuffles(sampler: Any) -> bool:
    theirs = (k for k in type(sampler).__mro__ if (k.__module__, k.__name__) == _TORCHDATA_SHUFFLE)
    return _is_plain(sampler, (RandomSampler, *theirs))


def _rehearsed(sampler: Any, dataset: object, seed: int, epochs: int) -> list[Any]:
    """The first epochs of a copy of a sampler, wherever the sampler itself stands."""

    def run(twin: Any, seeder: Seeder) -> list[Any]:
        seeder(seed)
        layers, indices = nesting(twin), []
        for epoch in range(epochs):
            for layer in layers:
                if isinstance(layer, EpochSampler):
                    layer.passes = layer.passes if epoch else Passes()
                elif hasattr(layer, "set_epoch"):
                    layer.set_epoch(epoch)
            indices += [index for index, _ in zip(twin, range(len(sampler)), strict=False)]
        return indices

    assert isinstance(sampler, Sized)
    return on_copy(sampler, run, keep=[dataset])


def _require_no_arguments(data: Any) -> None:
    if isinstance(data, Iterable):
        return
    try:
        inspect.signature(data).bind()
    except TypeError as error:
        raise TypeError(
            f"A function that gives the data is called without arguments ({error}). "
            'Wrap it, as in lambda: get_batch("train").'
        ) from None
