"""What a loop's first step shows, and the counting part of finding that out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from sgd_dynamics.tracker.loop_check.gradients import rounded, whole_ratio
from sgd_dynamics.tracker.loop_check.witness import Call

_CURE = "If the difference is intended, pass check_loop=False."
PREPARE = f"If the loop prepares each batch, pass that function as prepare=. {_CURE}"
WHOLE_LOSS = f"Put every term into loss_fn, and into forward= what it needs to see. {_CURE}"


class Mismatch(ValueError):
    """The loop descends another function than the tracker would measure."""


@dataclass
class Findings:
    """The step took `passes` backward passes over `accumulate` batches of `batch_size` examples.

    Backward gave the gradient of `factor` times our loss, if that could be told. Afterwards the
    loop multiplied it by the constant `later`, and did nothing else but clip it if `uniform`.
    `norm` is that gradient's, and `preparation` a change of the inputs that may be a fixed one.
    `refusal` says why nothing should be measured, and `doubt` why the criteria do not hold.
    """

    passes: int = 0
    accumulate: int = 1
    batch_size: int | None = None
    factor: float | None = None
    later: float = 1.0
    uniform: bool = True
    norm: float = 0.0
    preparation: list[float] | None = None
    refusal: str | None = None
    doubt: str | None = None
    notes: list[str] = field(default_factory=list)

    def compare_norms(
        self, left: Mapping[Tensor, float], used: Mapping[Tensor, float], ranks: int
    ) -> None:
        """From each weight's gradient norm as backward left it and as the optimizer got it."""
        pairs = [(left[weight], norm) for weight, norm in used.items() if weight in left]
        before, after = (math.hypot(*(pair[side] for pair in pairs)) for side in range(2))
        if not (0 < before < math.inf and after > 0):
            return
        self.norm, ratio = before, after / before
        if any(abs(b - ratio * a) > 0.02 * max(b, 0.01 * after) for a, b in pairs):
            self.uniform = False
            if ranks == 1:  # Several may average their gradients by hand.
                self.doubt = (
                    "After backward the loop changes the gradients by more than one common factor, "
                    "as a mask or clipping by value does."
                )
        elif ratio > 1:
            self.later = rounded(ratio, 1e-4)
        else:  # Clipping's factor is no 1/k but by chance.
            self.later = whole_ratio(ratio, 1e-6, 4096) or 1.0

    def count_batches(self, theirs: Sequence[Call], ours: Sequence[Call]) -> list[int]:
        """From the step's calls and ours on one batch. Returns the rows of each batch, if known."""
        rows = {call.batch: call.rows or 0 for call in theirs}
        distinct = len({call.digest for call in theirs}) // len({call.digest for call in ours})
        self.accumulate = max(1, min(len(rows), distinct))
        return list(rows.values()) if self.accumulate == len(rows) else []

    def count_rows(self, rows: Sequence[int], size: int, n: int) -> None:
        """Batches under our `size` are pieces of one, an epoch's last, or smaller."""
        if not rows or not 0 < min(rows) <= max(rows) < size:
            return
        if sum(rows) % size == 0:
            self.accumulate = sum(rows) // size
        elif sum(rows) != n % size:
            self.batch_size = max(rows)
