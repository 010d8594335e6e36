"""Whether examples come twice in an epoch, and whether the next epoch has the same order."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgd_dynamics.audit.ranks import Ranks
from sgd_dynamics.audit.reading import Reader
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import leaves

Ids = Callable[[Any], Any]
_KEPT = 4096
_OPENING = 2048
# Two epochs have the same order if this share of their first examples match, place by place.
_SAME = 0.9


@dataclass(frozen=True)
class Repeats:
    """`within_rank` and `across_ranks` are the shares of examples that were copies of others.

    `each_epoch` says whether a second pass began as the first did, and is None without one.
    `sets_epoch` names the class that has a `set_epoch` to call. `recognised` is False if no
    example of the second pass was seen in the first, as under random augmentation.
    """

    within_rank: Estimate
    across_ranks: Estimate
    each_epoch: bool | None
    sets_epoch: str | None
    recognised: bool
    stream_workers: int
    replacement: bool


class Census:
    """How often each example came, for those whose fingerprints lie below a falling bar."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.bar = 2**64
        self.opening: list[int] = []

    def add(self, prints: list[int]) -> None:
        self.opening += prints[: _OPENING - len(self.opening)]
        self.counts.update(one for one in prints if one < self.bar)
        while len(self.counts) > _KEPT:
            self.bar //= 2
            self.counts = self.below(self.bar)

    def below(self, bar: int) -> Counter[int]:
        return Counter({one: count for one, count in self.counts.items() if one < bar})


def fingerprints(batch: Batch, ids: Ids | None) -> list[int]:
    """A 64-bit number for each example, from everything in the batch or from its `ids`."""
    columns = leaves(batch.data) if ids is None else [ids(batch.data)]
    if ids is not None and len(columns[0]) != batch.size:
        raise ValueError(f"ids gave {len(columns[0])} values for a batch of {batch.size} examples.")
    return _hashes(*(column for column in columns if column is not None))


def _hashes(*columns: Any) -> list[int]:
    digests = [hashlib.sha1(usedforsecurity=False) for _ in range(len(columns[0]))]
    for column in columns:
        if isinstance(column, Tensor):
            flat = column.detach().cpu().to_dense().reshape(len(column), -1).contiguous()
            rows: Iterable[Any] = flat.view(-1).view(torch.uint8).numpy().reshape(len(column), -1)
        else:
            rows = (repr(item).encode() for item in column)
        for digest, row in zip(digests, rows, strict=True):
            digest.update(row)
    return [int.from_bytes(digest.digest()[:8]) for digest in digests]


def find_repeats(
    census: Census, reader: Reader, ids: Ids | None, steps: int, ranks: Ranks
) -> Repeats:
    """Compare the `census` of an epoch of `steps` with the next epoch's start and other ranks'."""

    def by_content() -> Iterator[list[int]]:
        return (fingerprints(batch, ids) for batch in reader.batches())

    def by_index() -> Iterator[list[int]]:
        return map(_hashes, reader.indices())

    def opening() -> list[int]:
        return list(itertools.islice(itertools.chain.from_iterable(epoch()), len(census.opening)))

    epoch = by_content
    second = [] if reader.once else opening()
    known = set(census.opening).union(census.counts)
    recognised = not ranks.all(known.isdisjoint(second))
    if not recognised and reader.indexed:
        epoch, census, recognised = by_index, Census(), True
        for prints in itertools.islice(epoch(), steps):
            census.add(prints)
        second = opening()
    matches = sum(a == b for a, b in zip(census.opening, second, strict=False))
    same = ranks.all(matches >= _SAME * len(census.opening))

    censuses = ranks.gather(census)
    bar = min(one.bar for one in censuses)
    counts = [one.below(bar) for one in censuses]
    holders = Counter(one for count in counts for one in count)
    return Repeats(
        within_rank=_copies([times for count in counts for times in count.values()], bar),
        across_ranks=_copies(list(holders.values()), bar),
        each_epoch=same if ranks.all(bool(second)) else None,
        sets_epoch=reader.sets_epoch,
        recognised=recognised,
        stream_workers=reader.stream_workers,
        replacement=reader.replacement,
    )


def _copies(times: list[int], bar: int) -> Estimate:
    """1 − distinct/total, from how often each of a sample of the distinct examples came."""
    mean, variance = float(np.mean(times)), float(np.var(times)) * (1 - bar / 2**64)
    return Estimate(1 - 1 / mean, math.sqrt(variance / len(times)) / mean**2)
