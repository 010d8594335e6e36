"""Long arrays that the loop rewrites after its last step, such as examples' weights or labels."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from sgd_dynamics import torch_private

MOST_ARRAYS, MOST_VALUES, SAMPLED = 16, 2**21, 256

Array = Tensor | np.ndarray


class Renewals:
    """A copy at each step would cost too much, so it only notes when they are written to."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._arrays = [one for one in arrays if math.prod(one.shape) <= MOST_VALUES][:MOST_ARRAYS]
        self._totals = list(map(_total, self._arrays))
        self._stamps: deque[list[int | bytes]] = deque(maxlen=2)

    def note(self) -> None:
        """Call it after each step."""
        self._stamps.append(list(map(_stamp, self._arrays)))

    def moved(self) -> list[Array]:
        """Those with other values since the last step. One that changes at every step is not."""
        if len(self._stamps) < 2:
            return []
        return [
            array
            for array, total, before, after in zip(
                self._arrays, self._totals, *self._stamps, strict=True
            )
            if before == after != _stamp(array) and not math.isclose(_total(array), total)
        ]


def _stamp(array: Array) -> int | bytes:
    if isinstance(array, np.ndarray):
        return array.flat[:: array.size // SAMPLED + 1].tobytes()
    try:
        return torch_private.version(array)
    except RuntimeError:  # A tensor made in inference mode keeps no count.
        return _stamp(_values(array.flatten()[:: array.numel() // SAMPLED + 1]))


def _values(array: Array) -> np.ndarray:
    return array.detach().cpu().double().numpy() if isinstance(array, Tensor) else array


def _total(array: Array) -> float:
    """Shuffling leaves it as it is. Weights that keep their sum still change it."""
    values = _values(array)
    return float(np.square(values[np.isfinite(values)] + 1.0, dtype=float).sum())
