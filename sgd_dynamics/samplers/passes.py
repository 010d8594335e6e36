"""One pass over a sampler: an iterator that knows its place and can be put back there."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import length_hint
from typing import Any, Self, cast

import torch
from torch import Tensor

from sgd_dynamics.samplers.dealers import Dealer

# Indices become Python integers a few at a time, so that these stay in the processor's cache.
_CHUNK = 2048
_TOO_LATE = (
    "set_epoch({}) came after a pass over epoch {} had begun, and that pass goes on. Call it "
    "before the loader starts. Lightning calls it too late when it resumes with workers: add the "
    "callback sgd_dynamics.lightning.ResumeSamplers()."
)


class Place:
    """An epoch, and how many of this rank's indices in it have been handed out."""

    def __init__(self, epoch: int = 0, position: int = 0) -> None:
        self.epoch, self.start = epoch, position
        self.overtaken_by: int | None = None
        self._indices: list[int] = []
        self._chunk = iter(self._indices)
        self._chunk_end = position

    @property
    def position(self) -> int:
        return self._chunk_end - length_hint(self._chunk)

    def serve(self, indices: list[int]) -> Iterator[int]:
        """An iterator over the next indices, which `position` follows at no cost per index."""
        self._indices, self._chunk = indices, iter(indices)
        self._chunk_end += len(indices)
        return self._chunk

    def overtake(self, epoch: int) -> None:
        """Note that another epoch was asked for, and end the chunk so that the reader sees it."""
        self.overtaken_by = epoch
        self._chunk_end = self.position
        self._indices.clear()


class Passes:
    """Where a sampler stands: the pass that is `running`, and the place of the `upcoming` one.

    While `held`, `set_epoch` is ignored, for a framework whose count of epochs is off.
    """

    def __init__(self) -> None:
        self.upcoming = Place()
        self.running: Place | None = None
        self.dealer: Dealer | None = None
        self.held = False
        self._placed = False
        self._announced: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "dealer": None}

    def set_epoch(self, epoch: int) -> None:
        # Accelerate calls this whenever it starts, with a count that begins at 0 in a resumed run.
        if dealer := Dealer.calling():
            self.dealer, self._announced = dealer, self.upcoming.epoch
        if dealer or self.held:
            return
        if self.running and self.running.epoch != epoch:
            self.running.overtake(epoch)
        self.go_to(self.upcoming if epoch == self.upcoming.epoch else Place(epoch))

    def go_to(self, place: Place) -> None:
        self.upcoming, self.running, self._placed = place, None, True

    def begin(self, place: Place | None = None) -> Place:
        """Start a pass, at the upcoming place unless another is given."""
        self.dealer = Dealer.calling()
        if place is None:
            place = self.upcoming
            if self.dealer and not self._placed:  # Its set_epoch misses a sampler wrapped twice.
                place = Place(self.dealer.epoch)
            elif self.dealer and self.dealer.skips:  # It counts from the start of the epoch.
                place = Place(place.epoch)
            elif self.dealer and self.dealer.resumes_itself and self._announced is not None:
                place = Place(self._announced)  # Its workers may begin a pass that it then drops.
        self.running, self.upcoming, self._placed = place, Place(place.epoch + 1), True
        return place

    def next_to_train(self, length: int) -> Place:
        """The place of the next index that training needs, in epochs of `length` indices."""
        if self.running is None:
            return self.upcoming
        place = self.running
        position = (
            self.dealer.trained(place.start, place.position) if self.dealer else place.position
        )
        ended = position is None or position >= length
        return self.upcoming if ended else Place(place.epoch, position or 0)


class _Reader:
    """Takes an epoch from its sampler when first read, and serves it in chunks.

    It must not take one sooner: a `DataLoader` with workers makes an iterator and drops it unread.
    """

    def __init__(self, passes: Passes, shard: Callable[[int], Tensor]) -> None:
        self.passes, self.shard = passes, shard
        self.place: Place | None = None

    def chunks(self) -> Iterator[Iterator[int]]:
        place = self.place = self.place or self.passes.begin()
        indices, dealer = self.shard(place.epoch), self.passes.dealer
        if dealer and dealer.pads and place.position:
            # It fills its last batches with the first indices that it saw, and would take others.
            indices = indices[
                torch.arange(len(indices) + -len(indices) % dealer.size) % len(indices)
            ]
        while place.position < len(indices):
            if place.overtaken_by is not None:
                warnings.warn(_TOO_LATE.format(place.overtaken_by, place.epoch), stacklevel=2)
                place.overtaken_by = None
            yield place.serve(indices[place.position : place.position + _CHUNK].tolist())


class Pass(chain[int]):
    """The iterator of an `EpochSampler`, with the state that torchdata saves for each batch.

    It derives from `chain` because a `__next__` written in Python would cost more than shuffling.
    """

    _reader: _Reader

    @classmethod
    def over(cls, passes: Passes, shard: Callable[[int], Tensor]) -> Self:
        reader = _Reader(passes, shard)
        self = cast(Self, cls.from_iterable(reader.chunks()))
        self._reader = reader
        return self

    def state_dict(self) -> dict[str, int]:
        place = self._reader.place or self._reader.passes.upcoming
        return {"epoch": place.epoch, "position": place.position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue a saved pass. Call it before the first `next`."""
        self._reader.place = self._reader.passes.begin(Place(state["epoch"], state["position"]))
