"""Recognizes a loader of Accelerate's, which deals a sampler's batches out to the ranks itself.

It does not tell the sampler so. The only sign is that the sampler is called from its code. Its
classes and attributes are read by their public names, so that a change to one raises.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

_COUNTER = "batch_index"  # A variable of its loop: nothing public tells how far a pass has come.


class Dealer:
    """One pass of such a loader, whose loop runs in `frame`."""

    def __init__(self, loader: Any, frame: FrameType) -> None:
        self._loader, self._frame = loader, frame
        self.epoch = loader.iteration
        self.resumes_itself = loader.use_stateful_dataloader
        self._skipped, self.pads = 0, False
        ranks = 1 if getattr(loader, "split_batches", True) else loader.state.num_processes
        layer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        while hasattr(layer, "batch_sampler"):
            self._skipped += getattr(layer, "skip_batches", 0)
            if hasattr(layer, "num_processes"):
                ranks = 1 if layer.split_batches else layer.num_processes
                self.pads = layer.even_batches and not layer.drop_last
            layer = layer.batch_sampler
        # The indices behind one batch on every rank, or 0 if the batches vary in size.
        self.size = ranks * (getattr(layer, "batch_size", None) or 0)
        self.skips = bool(self._skipped or loader.skip_batches)
        self.pads &= self.size > 0

    @classmethod
    def calling(cls) -> "Dealer | None":
        """The pass from which this call comes, if any."""
        for owner, frame in _callers():
            if isinstance(owner, DataLoader) and frame.f_code.co_flags & inspect.CO_GENERATOR:
                return cls(owner, frame)
        return None

    def trained(self, start: int, fetched: int) -> int | None:
        """How far training has had the pass, or None at its end. The loader fetches ahead."""
        if self._loader.end_of_dataloader:
            return None
        if self.resumes_itself:  # It will skip to its place in the epoch.
            return 0
        if _COUNTER not in self._frame.f_code.co_varnames:
            raise RuntimeError(
                "This version of Accelerate does not show how far its loader has come, so the "
                "sampler cannot be saved inside an epoch. Resume with skip_first_batches instead."
            )
        batches = self._skipped + self._frame.f_locals.get(_COUNTER, -1) + 1
        return start + batches * self.size if self.size else fetched


def deals_out() -> bool:
    """Whether the caller is going to share what it gets among several ranks."""
    for owner, _ in _callers():
        theirs = sys.modules["accelerate.data_loader"]
        if isinstance(owner, theirs.DataLoaderDispatcher):
            return owner.state.num_processes > 1
        if isinstance(owner, theirs.BatchSamplerShard | theirs.IterableDatasetShard):
            return owner.num_processes > 1
    return False


def _callers() -> Iterator[tuple[Any, FrameType]]:
    """Accelerate's running methods, each with its object, from the innermost on."""
    if "accelerate" in sys.modules:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            theirs = frame.f_globals.get("__name__", "").startswith("accelerate.")
            if theirs and frame.f_code.co_argcount:
                yield frame.f_locals.get(frame.f_code.co_varnames[0]), frame
