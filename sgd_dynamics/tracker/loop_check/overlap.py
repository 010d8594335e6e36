"""Whether a loop's rows are among ours as often as our own are, where draws repeat finite data.

A function that draws from the validation split gives batches that look like the loop's, but never
the same rows.
"""

from collections import Counter
from statistics import fmean, variance
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.loop_check.evidence import Evidence
from sgd_dynamics.tracker.loop_check.index import Index, index_of, row_keys

FEWEST_REPEATS = 50
WEIGHT = 0.15  # Our own share is a rough one, so the loop's must lack most of it.


class _Repeats:
    """`shares` are those of each of our batches' rows that another of them has too."""

    def __init__(self, batches: list[Tensor]) -> None:
        keys = [list(row_keys(batch)) if batch.dim() else [] for batch in batches]
        self.counts = Counter(key for batch in keys for key in set(batch))
        repeated = [[self.counts[key] > 1 for key in batch] for batch in keys if batch]
        enough = sum(map(sum, repeated)) >= FEWEST_REPEATS
        self.shares = list(map(fmean, repeated)) if enough else []


_REPEATS: WeakKeyDictionary[Index, _Repeats] = WeakKeyDictionary()


def shortfall(step: Evidence) -> Tensor:
    """The step's relative lack of our rows, above its variance by chance, (2, 1)."""
    loss, found = step.loss, [0.0, 0.0]
    if step.matched is not None and loss.setting().replacement and loss.ranks == 1:
        if (index := index_of(loss.data.examples)) not in _REPEATS:
            _REPEATS[index] = _Repeats([tensors(group.data)[0] for group in loss.groups])
        ours, theirs = _REPEATS[index], tensors(step.matched)[0]
        if ours.shares and (keys := list(row_keys(theirs))):
            due, seen = fmean(ours.shares), fmean(key in ours.counts for key in keys)
            found = [WEIGHT * (1 - seen / due), variance(ours.shares) * (WEIGHT / due) ** 2]
    return torch.tensor(found, device="cpu")[:, None]
