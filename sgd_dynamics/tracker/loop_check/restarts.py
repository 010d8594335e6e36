"""Finds a loop that starts a loader of fixed order anew before its end, as `break` and `zip` do."""

import weakref
from collections.abc import Callable
from typing import Any

from sgd_dynamics import torch_private
from sgd_dynamics.samplers import Incremental, SingleShuffle
from sgd_dynamics.tracker.loop_loss import LoopLoss

TIMES, HARMLESS = 2, 0.05  # passes in a row, and the share of the batches that they may leave


class Restarts:
    """Follows the first passes over the loader that was passed. Each costs a search of memory."""

    def __init__(self, loss: LoopLoss) -> None:
        self._loss, self._times, self._taken, self._done = loss, 0, 0, False
        self._epoch: Callable[[], Any] | None = None

    @property
    def found(self) -> bool:
        return self._times >= TIMES

    def see(self) -> None:
        """Call it at each step."""
        if self._done:
            return
        epoch = self._epoch() if self._epoch else None
        # With persistent workers, one iterator serves every pass.
        if epoch is not None and (taken := torch_private.progress_of(epoch)[0]) >= self._taken:
            self._taken = taken
            return
        data = self._loss.data
        batches = data.examples.population / (data.examples.batch_size or 1)
        short = self._taken + data.accumulate < (1 - HARMLESS) * batches
        self._times += bool(self._epoch and short)
        self._done = self.found or bool(self._epoch and not short) or not self._follow()

    def _follow(self) -> bool:
        loss = self._loss
        fixed = loss.setting().scheme in (Incremental.name, SingleShuffle.name)
        if not fixed or loss.batch_sampler is None:
            return False
        for epoch in torch_private.live_epochs():
            self._taken, _, batches = torch_private.progress_of(epoch)
            if batches is loss.batch_sampler:
                self._epoch = weakref.ref(epoch)
                return True
        return False
