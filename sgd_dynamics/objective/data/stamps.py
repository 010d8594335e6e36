"""Tells cheaply whether anything that a data set holds has changed, such as a few of its labels."""

import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from sgd_dynamics import torch_private
from sgd_dynamics.objective.data.private import LONG
from sgd_dynamics.objective.model.class_state import copy_class_state
from sgd_dynamics.objective.model.copying import Copier

MOST_BYTES = 2**24  # of an array whose values are read. Of a larger tensor, writes are counted.


def stamp(*holders: Any) -> int:
    walk = _Walk()
    walk(holders)
    copy_class_state(walk)  # It leads on to the variables that methods name.
    return hash(tuple(walk.marks))


class _Walk(Copier):
    """Goes where a copy would, and leaves a mark for each value on its way."""

    def __init__(self) -> None:
        super().__init__(lambda tensor: tensor)
        self.marks: list[Any] = []

    def __call__(self, item: Any) -> Any:
        if np.isscalar(item):
            self.marks.append(repr(item))
        elif isinstance(item, Tensor | np.ndarray):
            self.marks.append(_contents(item))
        elif isinstance(item, list | tuple | set | dict) and len(item) > LONG:
            values = item.values() if isinstance(item, dict) else item
            self.marks.append(tuple(v if type(v) in (int, float, str) else id(v) for v in values))
        else:
            return super().__call__(item)
        return item

    def _is_users(self, kind: type) -> bool:
        return issubclass(kind, Dataset) or super()._is_users(kind)


def _contents(array: Tensor | np.ndarray) -> int:
    with suppress(RuntimeError, TypeError, ValueError):  # It may be sparse, or hold objects.
        if isinstance(array, Tensor) and (array.nbytes > MOST_BYTES or not array.is_cpu):
            return hash((id(array), torch_private.version(array)))
        if isinstance(array, Tensor):
            array = array.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
        if array.nbytes <= MOST_BYTES:
            return zlib.crc32(np.ascontiguousarray(array).data)
    return id(array)
