"""Whether one batch of the loop's cannot have come from the data, though we hold only a sample.

Where the data is tensors in memory, any row that they lack shows it. Otherwise a shuffled batch is
strange if its rows rank far higher or lower among ours, by some statistic, than a draw's could.
"""

import math
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from sgd_dynamics.objective.data.evenness import row_statistics
from sgd_dynamics.tracker.loop_check.index import Index, row_keys
from sgd_dynamics.tracker.loop_loss import LoopLoss

CHANCE = 1e-9  # for each statistic of each batch
MOST_ROWS, KEY_VALUES, ROWS_AT_ONCE = 2**21, 32, 2**14


class _Reference:
    def __init__(self, loss: LoopLoss, index: Index) -> None:
        self._ours, examples = index.rows, loss.data.examples
        stored = [self._ours] if index.share == 1 else loss.data.columns
        self._stored = () if examples.augmented else stored
        # A rank may keep to a shard that is unlike the others.
        self._shuffled = loss.shuffled and examples.design_effect == loss.ranks == 1

    def rejects(self, batch: Tensor) -> bool:
        if self._keys is not None:
            return not _holds(self._keys, batch)
        if not self._shuffled or batch.is_complex():
            return False
        table, ours = row_statistics(batch).T.contiguous(), self._statistics
        places = torch.searchsorted(ours, table) + torch.searchsorted(ours, table, right=True)
        ranks = places.double().mean(1) / (2 * ours.shape[1])
        # A rank is sub-Gaussian with the variance 1/12 of an even draw, and ours are a draw too.
        variance = (1 / len(batch) + 1 / ours.shape[1]) / 12
        return bool((ranks - 0.5).abs().max() > math.sqrt(-2 * variance * math.log(CHANCE)))

    @cached_property
    def _keys(self) -> np.ndarray | None:
        """Of all the data's rows, unless they are changed on their way to the model."""
        kind = self._ours.dtype, self._ours.shape[1:], torch.strided
        alike = (t for t in self._stored if (t.dtype, t.shape[1:], t.layout) == kind)
        keys = (np.sort(_keys_of(tensor)) for tensor in alike if len(tensor) <= MOST_ROWS)
        return next((one for one in keys if _holds(one, self._ours)), None)

    @cached_property
    def _statistics(self) -> Tensor:
        return row_statistics(self._ours).T.sort().values.contiguous()


_REFERENCES: WeakKeyDictionary[Index, _Reference] = WeakKeyDictionary()


def is_strange(batch: Tensor, loss: LoopLoss, index: Index) -> bool:
    """For rows of the kind that `index` holds."""
    if index not in _REFERENCES:
        _REFERENCES[index] = _Reference(loss, index)
    return _REFERENCES[index].rejects(batch)


def _keys_of(tensor: Tensor) -> np.ndarray:
    parts = tensor.split(ROWS_AT_ONCE)
    return np.fromiter((key for part in parts for key in row_keys(part, KEY_VALUES)), np.int64)


def _holds(keys: np.ndarray, tensor: Tensor) -> bool:
    wanted = _keys_of(tensor)
    return bool((keys.take(keys.searchsorted(wanted), mode="clip") == wanted).all())
