"""Finds the `DataLoader` that a loop reads, which may be another than was passed."""

import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import (
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from sgd_dynamics import torch_private
from sgd_dynamics.objective.data.loader import WEIGHTED, length_of
from sgd_dynamics.samplers import Incremental, RandomReshuffle
from sgd_dynamics.tracker.loop_loss import LoopLoss

_SCHEMES = {RandomSampler: RandomReshuffle.name, SequentialSampler: Incremental.name}
_CURE = "Pass the loop's own loader."


class Loaders:
    """Call `see` at two steps. The loop's loaders are those that have moved between them."""

    def __init__(self, loss: LoopLoss) -> None:
        self._loss = loss
        self._counts: WeakKeyDictionary[Any, int] | None = None
        self._references = sys.getrefcount(loss.batch_sampler)
        self._sizes: list[int] = []  # of their data sets
        self._stored = 0  # and of ours, at that time
        self._difference: str | None = None

    def see(self) -> None:
        if self._counts is None:
            # An epoch of the loader that was passed holds on to its batch sampler.
            passed = sys.getrefcount(self._loss.batch_sampler) > self._references
            epochs = (
                []
                if passed and self._loss.batch_sampler is not None
                else torch_private.live_epochs()
            )
            self._counts = WeakKeyDictionary({e: torch_private.progress_of(e)[0] for e in epochs})
            return
        seen = [(before, *torch_private.progress_of(e)) for e, before in self._counts.items()]
        moved = [rest for before, count, *rest in seen if count > before]
        if not moved or any(
            isinstance(data, IterableDataset) or not length_of(data) for data, _ in moved
        ):
            return
        self._sizes, self._stored = [len(data) for data, _ in moved], self._loss.data.stored or 0
        if len(moved) == 1:
            self._difference = self._other_order(getattr(moved[0][1], "sampler", None))
            with suppress(Exception):  # Our collator may not take its examples.
                if self._loss.data.has_other_targets_than(moved[0][0]):
                    self._difference = "The loop's data set has other targets than the one passed."
        elif len({len(batches) for _, batches in moved}) == 1:  # They end an epoch together.
            self._sizes.append(sum(self._sizes))

    def doubt(self, foreign: bool) -> str | None:
        """A data set that repeats ours is as good, unless the loop's rows are `foreign`."""
        ours = self._stored
        alike = (size == ours if foreign else size % ours == 0 for size in self._sizes)
        if ours and not any(alike):
            sizes = " and ".join(f"{size:,}" for size in self._sizes)
            return (
                f"The loop reads a loader over {sizes} examples, but the data that was passed has "
                f"{ours:,}. {_CURE}"
            )
        return self._difference and f"{self._difference} {_CURE}"

    def _other_order(self, sampler: Any) -> str | None:
        setting = self._loss.setting()
        weighted = isinstance(sampler, WeightedRandomSampler) and sampler.weights.std() > 0
        some = isinstance(sampler, SubsetRandomSampler) and len(sampler) != setting.n
        if (weighted and setting.scheme != WEIGHTED) or (some and self._loss.ranks == 1):
            return f"The loop draws with a {type(sampler).__name__}, which was not passed."
        schemes = {_SCHEMES.get(type(sampler)), setting.scheme}
        if schemes == set(_SCHEMES.values()) and not self._loss.is_divisible:
            return (
                "Only one of the loop's loader and the one that was passed shuffles, and the loss "
                "depends on which examples share a batch."
            )
        return None
