"""Whether the weights are still those that the last step left."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from sgd_dynamics.linalg.shards import local
from sgd_dynamics.tracker.sketches import folded

# A projection after the step may undo all of it.
STEPS = 3.0
ROUNDING = 1e-3


class LastStep:
    """Keeps one column of one weight, as the last step found it and as it left it.

    `measured` is a sketch of all weights, if the last step was measured as it ended.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weight = next((p for p in weights if p.dim() > 1), next(iter(weights), None))
        self._columns: deque[Tensor] = deque(maxlen=2)
        self._weights = weights
        self.measured: Tensor | None = None

    def note(self) -> None:
        """Call it before and after each step."""
        if self._weight is not None:
            self._columns.append(_column(self._weight).clone())

    def note_measured(self) -> None:
        self.measured = folded(self._weights) if self._weights else None

    def was_adjusted(self) -> bool:
        """Whether the measured weights have since changed a little. It is said only once."""
        measured, self.measured = self.measured, None
        if measured is None or (now := folded(self._weights)).shape != measured.shape:
            return False
        change = (now - measured.cpu()).norm()
        return bool(change > ROUNDING * measured.norm()) and not self.has_moved()

    def has_moved(self, steps: float = STEPS) -> bool:
        """Since the last step, by over so many times its length and a change of precision."""
        if self._weight is None or len(self._columns) < 2:
            return False
        columns = (*self._columns, _column(self._weight))
        if len({column.shape for column in columns}) > 1:
            return False
        before, after, now = (column.cpu().double() for column in columns)
        rounding = torch.finfo(self._weight.dtype).eps * after.norm()
        return bool((now - after).norm() > steps * (after - before).norm() + rounding)


def _column(weight: Tensor) -> Tensor:
    values = local(weight.detach())
    return values[:, values.shape[1] // 2] if values.dim() > 1 and values.numel() else values
