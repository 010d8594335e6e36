"""Reads a stream as a `DataLoader`'s workers would, since each may read a source of its own."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from sgd_dynamics import torch_private
from sgd_dynamics.objective.data.trees import cloned
from sgd_dynamics.objective.model.copying import code_names, is_library


def as_workers_read(dataset: Any, loader: Any) -> Any:
    """The data set itself, unless its own code asks which worker it is in.

    A `worker_init_fn` is not run, as it may change the process. If that does the splitting, the
    unsplit data set is the whole.
    """
    classes = (kind for kind in type(dataset).__mro__ if not is_library(kind.__module__))
    asks = any("get_worker_info" in _names(one) for kind in classes for one in vars(kind).values())
    if not (asks and loader.num_workers) or "dataset" in _names(loader.worker_init_fn):
        return dataset
    return Workers(dataset, loader.num_workers, loader.batch_size or 1)


def _names(function: Any) -> frozenset[str]:
    return code_names(function.__code__)[0] if isinstance(function, FunctionType) else frozenset()


class Workers(IterableDataset[Any]):
    """So many copies of `dataset` take turns at giving `size` items."""

    def __init__(self, dataset: Any, count: int, size: int) -> None:
        self.dataset, self.count, self.size = dataset, count, size

    def __iter__(self) -> Iterator[Any]:
        seed, turns = int(torch.randint(2**31, (), device="cpu")), deque[Any]()
        for number in range(self.count):
            twin = copy.copy(self.dataset)
            info = SimpleNamespace(
                id=number, num_workers=self.count, seed=seed + number, dataset=twin
            )
            turns.append((info, itertools.chain.from_iterable([twin])))  # It begins when read.
        while turns:
            info, items = turns.popleft()
            with torch_private.in_worker(info):
                batch = list(map(cloned, itertools.islice(items, self.size)))
            yield from batch
            if len(batch) == self.size:
                turns.append((info, items))

    def __len__(self) -> int:
        return len(self.dataset)
