"""Finds the `DataLoader` that a loop reads, which may be another than was passed."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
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
from sgd_dynamics.tracker.loop_check.index import index_of
from sgd_dynamics.tracker.loop_loss import LoopLoss

_SCHEMES = {RandomSampler: RandomReshuffle.name, SequentialSampler: Incremental.name}
_OTHER_TARGETS = "The loop's data set has other targets than the one passed."
_OTHER_INPUTS = "The loop reads another data set than was passed, whose examples differ."
FIRST, SPAN = 2, 2  # The first look begins at this step, and each takes so many.
SHORTEST_GAP, LONGEST_GAP = 16, 512  # between searches, which are slow


class _Seen(NamedTuple):
    """The `sizes` of the loop's data sets, and of `ours` then. `reads` says what else differs."""

    sizes: tuple[int, ...] = ()
    ours: int = 0
    order: str | None = None
    reads: str | None = None

    def doubt(self, foreign: bool) -> str | None:
        """A data set that repeats ours is as good, unless the loop's rows are `foreign`."""
        alike = (size == self.ours if foreign else size % self.ours == 0 for size in self.sizes)
        if self.ours and not any(alike):
            sizes = " and ".join(f"{size:,}" for size in self.sizes)
            return (
                f"The loop reads a loader over {sizes} examples, but the data that was passed has "
                f"{self.ours:,}."
            )
        return _OTHER_TARGETS if self.reads == "targets" else self.order


class Loaders:
    """The loop's loaders are those that move during a look.

    `changed` says that it has gone on to one that differs, some time after step `agreed_at`.
    """

    def __init__(self, loss: LoopLoss) -> None:
        self._loss, self._references = loss, sys.getrefcount(loss.batch_sampler)
        self._counts: WeakKeyDictionary[Any, int] | None = None
        self._first: _Seen | None = None
        self._began = self.agreed_at = 0
        self.changed: str | None = None

    def state_dict(self) -> dict[str, Any]:
        first = self._first and tuple(self._first)
        return {"first": first, "agreed_at": self.agreed_at, "changed": self.changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first = _Seen(*state["first"]) if state.get("first") else None
        self.agreed_at, self.changed = state.get("agreed_at", 0), state.get("changed")

    def see(self, step: int, recognized: bool) -> None:
        """Call it at each step. Later looks are needless while our examples are `recognized`."""
        if self._counts is not None:
            if step >= self._began + SPAN:
                counts, self._counts = self._counts, None
                self._end(step, counts)
        elif step == FIRST or (self._first and not (recognized or self.changed)):
            gap = min(LONGEST_GAP, max(SHORTEST_GAP, self._began // 4))
            if self._reads_ours:
                self._first, self.agreed_at = self._first or _Seen(), step
            elif step == FIRST or step >= self._began + gap:
                epochs, self._began = torch_private.live_epochs(), step
                self._counts = WeakKeyDictionary(
                    {e: torch_private.progress_of(e)[0] for e in epochs}
                )

    def doubt(self, foreign: bool) -> str | None:
        """About the loader of the first steps."""
        doubt = self._first and self._first.doubt(foreign)
        return f"{doubt} Pass the loop's own loader." if doubt else None

    @property
    def reads_other_inputs(self) -> bool:
        return bool(self._first and self._first.reads == "inputs")

    @property
    def _reads_ours(self) -> bool:
        """An epoch of the loader that was passed holds on to its batch sampler."""
        held = sys.getrefcount(self._loss.batch_sampler) > self._references
        return held and self._loss.batch_sampler is not None

    def _end(self, step: int, counts: WeakKeyDictionary[Any, int]) -> None:
        first, step_takes = self._began == FIRST, SPAN * self._loss.data.accumulate
        # An evaluation between two steps moves its loader by another number of batches.
        moved = [
            (data, batches)
            for epoch, before in counts.items()
            for count, data, batches in [torch_private.progress_of(epoch)]
            if (count > before if first else count == before + step_takes)
        ]
        if not moved or any(isinstance(d, IterableDataset) or not length_of(d) for d, _ in moved):
            return
        seen = self._seen(moved)
        if self._first is None:
            self._first, self.agreed_at = seen, step
        elif self._first.doubt(foreign=True) or len(moved) > 1:
            return
        elif doubt := seen.doubt(False) or (seen.reads and not self._first.reads and _OTHER_INPUTS):
            self.changed = f"{doubt} Start a new tracker on each new loader."
        else:
            self.agreed_at = step

    def _seen(self, moved: list[tuple[Any, Any]]) -> _Seen:
        sizes, data = tuple(len(data) for data, _ in moved), self._loss.data
        if len(moved) > 1:
            together = len({len(batches) for _, batches in moved}) == 1  # They end an epoch so.
            return _Seen(sizes + (sum(sizes),) * together, data.stored or 0)
        ((dataset, batches),), reads = moved, None
        with suppress(Exception):  # Our collator may not take its examples.
            blind = data.examples.augmented or index_of(data.examples).column is None
            reads = data.difference_from(dataset) if blind else None
        order = self._other_order(getattr(batches, "sampler", None))
        return _Seen(sizes, data.stored or 0, order, reads)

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
