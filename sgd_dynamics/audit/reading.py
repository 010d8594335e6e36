"""Reads a copy of the user's loader, so that their own stays where it was."""

from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.private import Copier
from sgd_dynamics.objective.data.seeded_reads import on_copy
from sgd_dynamics.samplers import EpochSampler
from sgd_dynamics.samplers.nesting import nesting

R = TypeVar("R")


def with_reader(loader: Any, use: Callable[["Reader"], R], device: torch.device) -> R:
    """`use` a reader of a copy of `loader`. An iterator is read as it is."""
    map_style = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if map_style or isinstance(loader, Tensor | Mapping) or not hasattr(loader, "__iter__"):
        raise TypeError(
            f"A {type(loader).__name__} has no order of batches to audit. Pass the DataLoader "
            "or the stream of batches that training reads."
        )
    keep = [loader] if _is_iterator(loader) or isinstance(loader, list | tuple) else []
    for inner in _data_loaders(loader):
        # Workers make their own copies, and a spawned one can import only the original functions.
        if inner.num_workers:
            keep += [inner.dataset, inner.collate_fn, inner.worker_init_fn]
    copier = Copier(keep, arrays=False)
    if not Reader(copier(loader)).indexed and copier.consumed:
        raise ValueError(
            f"This stream reads from a {type(copier.consumed[0]).__name__}, so the audit would "
            "take examples from training. Build one for the audit alone, and pass iter(loader)."
        )

    def read(twin: Any, _: object) -> R:
        try:
            return use(Reader(twin))
        finally:
            # Persistent workers must end now: under the garbage collector each takes five seconds.
            for inner in _data_loaders(twin):
                vars(inner).clear()

    return on_copy(loader, read, device, keep)


class Reader:
    """Epochs of a loader, read through its own sampler, workers and collate function."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.once = loader, _is_iterator(loader)
        dataset = getattr(loader, "dataset", None)
        self.indexed = isinstance(loader, DataLoader) and not isinstance(dataset, IterableDataset)
        samplers = nesting(loader)[1:] if self.indexed else []
        # A stream's own length may count examples, and does not say how workers share it.
        knows = self.indexed and isinstance(samplers[-1], Sized)
        self.length = len(loader) if knows or isinstance(loader, list | tuple) else None
        self.replacement = any(getattr(sampler, "replacement", False) for sampler in samplers)
        workers = max((inner.num_workers for inner in _data_loaders(loader)), default=0)
        self.stream_workers = 0 if self.indexed else workers
        # Our own samplers move on by themselves.
        owners = (one for one in (loader, dataset, *samplers) if not isinstance(one, EpochSampler))
        self.sets_epoch = next((type(o).__name__ for o in owners if hasattr(o, "set_epoch")), None)

    def batches(self) -> Iterator[Batch]:
        """The next epoch."""
        most = getattr(self._loader, "batch_size", None)
        for data in self._loader:
            batch = Batch.of(data)
            if not batch.divisible or (most and batch.size > most):
                raise ValueError(
                    "The audit cuts batches into examples, so each item of the loader must be a "
                    "batch of tensors whose first dimension is the example. Batch a stream of "
                    "examples with a DataLoader; rearrange other layouts in forward=."
                )
            if batch.size:
                yield batch

    def indices(self) -> Iterator[list[Any]]:
        """The next epoch of an `indexed` loader, as the indices of each batch. Loads nothing."""
        return (np.atleast_1d(batch).tolist() for batch in nesting(self._loader)[1])


def _is_iterator(loader: Any) -> bool:
    return isinstance(loader, Iterator) and not isinstance(loader, IterableDataset)


def _data_loaders(loader: Any) -> list[DataLoader[Any]]:
    """The loader itself, or the one among the stages of a WebDataset pipeline."""
    return [
        one for one in (loader, *getattr(loader, "pipeline", ())) if isinstance(one, DataLoader)
    ]
