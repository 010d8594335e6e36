"""Whether the weights are still those that the last step left."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from sgd_dynamics.linalg.shards import local
from sgd_dynamics.tracker.sketches import folded

# A projection after the step may undo all of it.
STEPS = 3.0
ROUNDING = 1e-3
STRETCHES, HARMLESS = 3, 0.05


class LastStep:
    """Keeps a column of the first and of the last matrix, as the last step found and left them.

    `measured` is a sketch of all weights, if the last step was measured as it ended.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        matrices = [p for p in weights if p.dim() > 1] or list(weights)
        self._watched = list(dict.fromkeys(matrices[:1] + matrices[-1:]))
        self._columns: deque[list[Tensor]] = deque(maxlen=3)
        self._weights = weights
        self.measured: Tensor | None = None
        self._stretches: list[float] = []

    def note(self) -> None:
        """Call it before and after each step."""
        self._columns.append([_column(weight).clone() for weight in self._watched])

    def note_measured(self) -> None:
        self.measured = folded(self._weights) if self._weights else None

    def was_adjusted(self) -> bool:
        """Whether the measured weights have since changed. It is said only once."""
        measured, self.measured = self.measured, None
        if measured is None or (now := folded(self._weights)).shape != measured.shape:
            return False
        change = (now - measured.cpu()).norm()
        return bool(change > ROUNDING * measured.norm())

    def is_stretched(self) -> bool:
        """Whether each of the first steps was then made longer or shorter by the same share.

        Call it before each step. It is said only once.
        """
        if len(self._stretches) == STRETCHES or not (moves := self._moves()):
            return False
        step, later, _ = next(iter(moves.values()))
        self._stretches.append(float(later @ step / (step @ step)))
        first, *others = self._stretches
        alike = all(math.isclose(first, other, rel_tol=HARMLESS) for other in others)
        return len(self._stretches) == STRETCHES and alike and abs(first) > HARMLESS

    def has_moved(self, steps: float = STEPS) -> bool:
        """Since the last step, by over so many times its length and a change of precision."""
        return bool(self.moved(steps))

    def has_jumped(self) -> bool:
        """Whether they have moved, and by more than the loop moved them before the last step."""
        if len(self._columns) < 3:
            return self.has_moved()
        moves = self._moves()
        gaps = zip(self._watched, self._columns[0], self._columns[1], strict=True)
        usual = {w: (b.cpu() - a.cpu()).norm() for w, a, b in gaps if a.shape == b.shape}
        return any(moves[w][1].norm() > STEPS * usual.get(w, 0) for w in self.moved())

    def moved(self, steps: float = STEPS) -> list[Tensor]:
        """The matrices that have."""
        moves = self._moves().items()
        return [
            w for w, (step, later, error) in moves if later.norm() > steps * step.norm() + error
        ]

    def _moves(self) -> dict[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Each column's change in the last step, its change since, and its rounding error."""
        moves = {}
        histories = zip(self._watched, *list(self._columns)[-2:], strict=True)
        for weight, *kept in histories if len(self._columns) > 1 else ():
            before, after, now = (c.cpu().double().flatten() for c in (*kept, _column(weight)))
            if before.shape == after.shape == now.shape:
                rounding = torch.finfo(weight.dtype).eps * after.norm()
                moves[weight] = after - before, now - after, rounding
        return moves


def _column(weight: Tensor) -> Tensor:
    values = local(weight.detach())
    return values[:, values.shape[1] // 2] if values.dim() > 1 and values.numel() else values
