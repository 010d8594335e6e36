"""A look at one step that costs next to nothing, and tells when a check is worth its cost."""

import threading
from collections.abc import Mapping, Sequence

from torch import Tensor

from sgd_dynamics.tracker.frames import running_loss, variables


class Glance:
    """Counts a step's backward passes, and notes whether the loop holds a batch of `size` rows."""

    __torch_unserializable__ = True  # Pickling a weight then drops the hook without a warning.

    def __init__(self, trained: Sequence[Tensor], size: int) -> None:
        self._size, self._thread = size, threading.get_ident()
        self._passes, self._sized = 0, False
        self._handles = [weight.register_hook(self) for weight in trained[-1:]]

    def __call__(self, _: Tensor | None) -> None:
        if running_loss(self._thread) is None:
            return
        self._passes += 1
        if self._passes == 1:
            held = (t for item in variables(self._thread) for t in _shallow(item))
            self._sized = any(t.shape[:1] == (self._size,) for t in held if not t.is_nested)

    def end(self) -> list[int]:
        while self._handles:
            self._handles.pop().remove()
        return [self._passes, self._sized]


def _shallow(item: object) -> list[Tensor]:
    parts = list(item.values()) if isinstance(item, Mapping) and len(item) <= 16 else item
    parts = parts if isinstance(parts, list | tuple) and len(parts) <= 16 else [parts]
    return [part for part in parts if isinstance(part, Tensor)]
