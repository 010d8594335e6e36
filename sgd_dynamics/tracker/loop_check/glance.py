"""A look at one step that costs next to nothing, and tells when a check is worth its cost."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.frames import running_loss, tensors_in, variables
from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.index import row_keys
from sgd_dynamics.tracker.loop_check.tap import Tap
from sgd_dynamics.tracker.loop_loss import LoopLoss

KEPT = 4  # inputs of earlier calls


class Glance:
    """Counts a step's backward `passes`, and whether the loop holds a batch of `size` rows.

    With a `tap`, it also takes the census's `looks` at each pass. The model's inputs count for
    those if it gets the examples `direct`. `dropped_rows` says that it got only some of a batch.
    """

    __torch_unserializable__ = True  # Pickling a weight then drops the hook without a warning.

    def __init__(self, loss: LoopLoss, size: int, tap: Tap | None, direct: bool) -> None:
        self.passes, self.sized = 0, False
        self._loss, self._size, self._tap, self._thread = loss, size, tap, threading.get_ident()
        self._direct, self._calls, self.dropped_rows = direct, 0, False
        self._given: list[Tensor] = []
        self._whole: list[Tensor] = []  # Batches of the usual size, beside fewer rows given.
        self._batches: list[tuple[int, Sequence[Tensor], Sequence[Tensor]]] = []
        self._weights = loss.trained[-1:]
        self._handles = [weight.register_hook(self) for weight in self._weights]
        if tap:
            tap.open(self)

    def before_call(self, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and running_loss(self._thread) is None:
            self._calls += 1
            # The model may change them in place, and may also be run on other data before backward.
            given = [t.detach().clone() for t in tensors((args, kwargs)) if _has_rows(t)]
            self._given = [*given, *self._given[:KEPT]]

    def after_call(self, output: Any) -> None:
        """Outputs say nothing about the examples."""

    def __call__(self, _: Tensor | None) -> None:
        if running_loss(self._thread) is None:
            return
        self.passes += 1
        if self._given and self._weights[0].grad is None:  # Any earlier passes were cleared away.
            self._batches = []
        # A second pass through the same call, as for another head, brings no new examples.
        if self.passes == 1 or (self._tap and (self._given or not self._calls)):
            held = [t for t in tensors_in(variables(self._thread)) if _has_rows(t)]
            self.sized |= any(len(t) == self._size for t in held)
            whole = any(len(t) == self._size for t in self._given) and self._calls > 1
            rows = self._size if whole or not self._given else min(len(self._given[0]), self._size)
            if self._given and self._loss.data.examples.given:  # Its batches differ in size.
                rows = len(self._given[0])
            self._batches += [
                (rows, [t for t in held if len(t) == rows], self._given * self._direct)
            ]
            if self._calls == 1 and rows < self._size:
                self._whole = [
                    t for t in held if t.shape == (self._size, *self._given[0].shape[1:])
                ]
            self._given = []

    def end(self) -> list[Look]:
        while self._handles:
            self._handles.pop().remove()
        if not self._tap:
            return []
        self._tap.close()
        if self.passes == self._calls == 1 and self._whole and (given := self._batches[0][2]):
            keys = set(row_keys(given[0]))
            self.dropped_rows = any(keys and keys <= set(row_keys(whole)) for whole in self._whole)
        return list(filter(None, (Look.at(self._loss, *batch) for batch in self._batches)))


def _has_rows(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and not tensor.is_nested
