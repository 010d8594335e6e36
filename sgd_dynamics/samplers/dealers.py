"""Recognizes a loader of Accelerate's, which deals a sampler's batches out to the ranks itself.

It does not tell the sampler so. The only sign is that the sampler is called from its code.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

_MODULE = "accelerate.data_loader"


class Dealer:
    """One pass of such a loader, whose `__iter__` runs in `frame`."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, loader = frame, frame.f_locals["self"]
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
        for frame in _callers():
            is_loader = hasattr(frame.f_locals["self"], "end_of_dataloader")
            if is_loader and frame.f_code.co_name == "__iter__":
                return cls(frame)
        return None

    def trained(self, start: int, fetched: int) -> int | None:
        """How far training has had the pass, or None at its end. The loader fetches ahead."""
        variables = self._frame.f_locals
        if variables["self"].end_of_dataloader:
            return None
        if self.resumes_itself:  # It will skip to its place in the epoch.
            return 0
        batches = self._skipped + variables.get("batch_index", -1) + 1
        return start + batches * self.size if self.size else fetched


def deals_out() -> bool:
    """Whether the caller is going to share what it gets among several ranks."""
    owners = (frame.f_locals["self"] for frame in _callers())
    return any(getattr(getattr(one, "state", one), "num_processes", 1) > 1 for one in owners)


def _callers() -> Iterator[FrameType]:
    """The running methods of Accelerate's loaders and batch samplers."""
    if _MODULE in sys.modules:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_globals.get("__name__") == _MODULE and "self" in frame.f_code.co_varnames:
                yield frame
