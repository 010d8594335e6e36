"""Finds the `DataLoader` that a loop reads, which may be another than was passed."""

from collections.abc import Sized

from torch.utils.data import RandomSampler, SequentialSampler

from sgd_dynamics import torch_private
from sgd_dynamics.samplers import Incremental, RandomReshuffle
from sgd_dynamics.tracker.loop_loss import LoopLoss

_SCHEMES = {RandomSampler: RandomReshuffle.name, SequentialSampler: Incremental.name}
_CURE = "Pass the loop's own loader."


class Loaders:
    """Call `see` at two steps in a row. The loop's loader is the one that has moved between."""

    def __init__(self, loss: LoopLoss) -> None:
        self._loss = loss
        self._given: dict[int, int] = {}
        self._sizes: tuple[int, int] | None = None  # of its data set, and of ours
        self._regrouped = False

    def see(self) -> None:
        epochs = torch_private.epochs_under_way()
        before, self._given = self._given, {key: count for key, count, *_ in epochs}
        moved = [rest for key, count, *rest in epochs if count > before.get(key, count)]
        if len(moved) != 1:
            return
        (data, batches), loss = moved[0], self._loss
        if isinstance(data, Sized) and loss.data.stored:
            self._sizes = len(data), loss.data.stored
        schemes = {_SCHEMES.get(type(getattr(batches, "sampler", None))), loss.setting().scheme}
        self._regrouped = schemes == set(_SCHEMES.values()) and not loss.is_divisible

    def doubt(self, foreign: bool) -> str | None:
        """A data set that repeats ours is as good, unless the loop's rows are `foreign`."""
        theirs, ours = self._sizes or (1, 1)
        if theirs % ours or (foreign and theirs != ours):
            return (
                f"The loop reads a loader over {theirs:,} examples, but the data that was passed "
                f"has {ours:,}. {_CURE}"
            )
        if self._regrouped:
            return (
                "Only one of the loop's loader and the one that was passed shuffles, and the loss "
                f"depends on which examples share a batch. {_CURE}"
            )
        return None
