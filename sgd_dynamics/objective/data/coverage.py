"""Which examples a loader trains on, found without advancing it."""

import copy
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from sgd_dynamics.samplers import EpochSampler, Incremental


class Coverage(NamedTuple):
    indices: Tensor
    shuffles: bool
    batch_size: int | None


def coverage(loader: DataLoader[Any]) -> Coverage:
    """The indices of an epoch over all ranks, for a loader that batches a map-style data set."""
    batches: Any = loader.batch_sampler
    while hasattr(batches, "batch_sampler"):  # Accelerate's shard of a whole batch sampler
        batches = batches.batch_sampler
    if isinstance(batches, BatchSampler) and type(batches).__iter__ is BatchSampler.__iter__:
        return Coverage(*_sampled(batches.sampler, loader.dataset), batches.batch_size)
    drawn = rehearse(batches, loader.dataset)
    indices = torch.tensor([int(index) for batch in drawn for index in batch])
    return Coverage(indices, False, max(map(len, drawn), default=None))


def _sampled(sampler: Any, dataset: object) -> tuple[Tensor, bool]:
    if isinstance(sampler, EpochSampler):
        return torch.arange(sampler.n), not isinstance(sampler, Incremental)
    if isinstance(sampler, DistributedSampler):
        if hasattr(sampler.dataset, "_sampler"):  # Lightning's shard of a whole sampler
            return _sampled(sampler.dataset._sampler, dataset)
        assert isinstance(sampler.dataset, Sized)
        return torch.arange(len(sampler.dataset)), sampler.shuffle
    if isinstance(sampler, SubsetRandomSampler):
        return torch.as_tensor(sampler.indices), True
    if isinstance(sampler, RandomSampler) or type(sampler) is SequentialSampler:
        return torch.arange(len(sampler.data_source)), isinstance(sampler, RandomSampler)
    # One epoch as drawn: under a weighted sampler its repeats stand for the weights.
    return torch.tensor([int(index) for index in rehearse(sampler, dataset)]), False


def rehearse(sampler: Any, dataset: object) -> list[Any]:
    """One pass over a copy of a sampler."""
    if not isinstance(sampler, Sized):
        raise ValueError(
            f"The loader's {type(sampler).__name__} has no length, so its epoch cannot be read. "
            "Pass the Dataset with batch_size= in place of the loader."
        )
    return list(copy.deepcopy(sampler, {id(dataset): dataset}))  # type: ignore[call-overload]
