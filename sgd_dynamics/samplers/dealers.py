"""Recognizes a loader of Accelerate's, which deals a sampler's batches out to the ranks itself.

It does not tell the sampler so. The only sign is that the sampler is called from its code.
"""

import inspect
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

_MODULE = "accelerate.data_loader"


def deals_out() -> bool:
    """Whether the caller is going to share what it gets among several ranks."""
    owners = (getattr(owner, "state", owner) for owner, _ in _callers())
    return any(getattr(owner, "num_processes", 1) > 1 for owner in owners)


def iterating_loader() -> Any:
    """The loader of Accelerate's that is being iterated in this call, or None."""
    running = (owner for owner, method in _callers() if method == "__iter__")
    return next((owner for owner in running if hasattr(owner, "end_of_dataloader")), None)


class Dealer:
    """What a pass must know about such a loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)
        self.epoch = loader.iteration
        self.resumes_itself = loader.use_stateful_dataloader
        self.skips, self.pads = bool(loader.skip_batches), False
        splits = getattr(loader, "split_batches", True)
        ranks = 1 if splits else loader.state.num_processes
        layer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        while hasattr(layer, "batch_sampler"):
            self.skips |= bool(getattr(layer, "skip_batches", 0))
            if hasattr(layer, "num_processes"):
                ranks = 1 if layer.split_batches else layer.num_processes
                self.pads = layer.even_batches and not layer.drop_last
            layer = layer.batch_sampler
        # The indices behind one batch on every rank, or 0 if the batches vary in size.
        self.size = ranks * (getattr(layer, "batch_size", None) or 0)
        self.pads &= self.size > 0

    def trained(self, fetched: int, length: int) -> int:
        """How many indices training has had. The loader holds one batch back until its last."""
        loader = self._loader()
        if fetched >= length and (loader is None or loader.end_of_dataloader):
            return length
        if self.resumes_itself:  # It will skip to its place in the epoch.
            return 0
        return max(0, fetched - 1) // self.size * self.size if self.size else fetched


def _callers() -> Iterator[tuple[Any, str]]:
    """Accelerate's loaders and batch samplers on the stack, each with its running method."""
    if _MODULE in sys.modules:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_globals.get("__name__") == _MODULE and "self" in frame.f_code.co_varnames:
                yield frame.f_locals["self"], frame.f_code.co_name
