"""Finds a model that carries a state from one batch to the next, as truncated BPTT does.

A measurement runs every batch from the state that the model has now. That is right for a queue or a
running mean under shuffling, where any batch may come next. In a fixed order each has its own.
"""

from contextlib import suppress

import torch

from sgd_dynamics.tracker.loop_check.fingerprint import HARMLESS, Fingerprints
from sgd_dynamics.tracker.loop_loss import LoopLoss

PAIRS = 4  # of batches
LOOKS = 2  # that find no state. At the first, weights that start at zero may hide it.


class Memory:
    """Unless `enabled`, nothing is looked at. Nor is a model that was seen to remember nothing."""

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._looks = loss, LOOKS * enabled

    def matters(self) -> bool:
        """Whether a batch's gradient clearly depends on the batch before it."""
        loss = self._loss
        if not (self._looks and loss.trained) or loss.shuffled or len(loss.groups) < 2:
            return False
        with suppress(Exception):  # The first measurement says why a pass fails.
            take, pairs = Fingerprints(loss).take, []
            for before, batch in zip(loss.groups[:PAIRS], loss.groups[1:], strict=False):
                pairs.append(torch.stack([take(batch), take(before, batch)]))
                if torch.allclose(*pairs[0]):
                    self._looks -= 1
                    return False
            alone, after = torch.stack(pairs, dim=1)
            return bool((alone - after).norm() > HARMLESS * after.norm())
        return False
