"""A look at one step that costs next to nothing, and tells when a check is worth its cost."""

import threading
from collections.abc import Sequence

from torch import Tensor

from sgd_dynamics.tracker.frames import running_loss, tensors_in, variables


class Glance:
    """Counts a step's backward `passes`, and keeps what the loop `held` that has `size` rows."""

    __torch_unserializable__ = True  # Pickling a weight then drops the hook without a warning.

    def __init__(self, trained: Sequence[Tensor], size: int) -> None:
        self.size, self._thread = size, threading.get_ident()
        self.passes = 0
        self.held: list[Tensor] = []
        self._handles = [weight.register_hook(self) for weight in trained[-1:]]

    def __call__(self, _: Tensor | None) -> None:
        if running_loss(self._thread) is None:
            return
        self.passes += 1
        if self.passes == 1:
            held = (t for t in tensors_in(variables(self._thread)) if not t.is_nested)
            self.held = [t for t in held if t.shape[:1] == (self.size,)]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
