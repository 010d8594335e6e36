"""Finds a loop that cuts tensors in their stored order, and starts again before their last batch.

`for i in range(len(x) // b)` never trains on the rows that are left over.
"""

from dataclasses import dataclass, field

from sgd_dynamics.objective.data.loader import UNKNOWN_ORDER
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.index import index_of
from sgd_dynamics.tracker.loop_loss import LoopLoss


@dataclass
class Tail:
    """`starts` are the steps of the first epoch that took the first stored rows.

    A loop that leaves out the last batch takes them again at step `turn`.
    """

    starts: list[int] = field(default_factory=list)
    turn: int = 0

    def wants(self, step: int) -> bool:
        return step == self.turn and self.starts == [1]

    def see(self, step: int, looks: list[Look], loss: LoopLoss) -> int | None:
        """How many rows the loop trains on, once that has shown."""
        setting, stored, index = loss.setting(), loss.data.tensors, index_of(loss.data.examples)
        k, size = setting.steps_per_epoch, setting.batch_size
        self.turn = k
        plain = setting.scheme == UNKNOWN_ORDER and len(looks) == 1 and not loss.habits.rows
        if stored is None or not (plain and k > 2 and step <= k and looks[0].places):
            return None
        first = (t for t in tensors(stored.take(slice(size)).data) if index.may_hold(t, size))
        if looks[0].places not in (sorted(set(index.found(tensor))) for tensor in first):
            return None
        self.starts = [*self.starts[:2], step]
        return (k - 1) * size if self.starts == [1, k] else None
