"""What one step of a loop shows, and the counting of its batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sgd_dynamics.tracker.loop_check.calls import Call

_CURE = "If the difference is intended, pass check_loop=False."
PREPARE = f"If the loop prepares each batch, pass that function as prepare=. {_CURE}"
WHOLE_LOSS = f"Put every term into loss_fn, and into forward= what it needs to see. {_CURE}"


class Mismatch(ValueError):
    """The loop descends another function than the tracker would measure."""


def restored(kind: Any, state: Mapping[str, Any]) -> Any:
    """A dataclass from a state that an earlier release may have stored with other fields."""
    return kind(**{one.name: state[one.name] for one in fields(kind) if one.name in state})


@dataclass
class Findings:
    """The step took `passes` backward passes over `accumulate` batches of `batch_size` examples.

    Backward gave the gradient of `factor` times our loss, if that could be told. Afterwards the
    loop multiplied it by the constant `later`, and did nothing else but clip it if `uniform`.
    If it `clips_by_largest`, that entry and not the norm ends at the limit.
    `norm` is that gradient's, and `ratio` all that it was multiplied by. `preparation` is a change
    of the inputs that may be a fixed one. `rows` and `smallest` are the most and the fewest
    examples that the model got at once. Unless the step was `tried` and then `examined`, only its
    passes and its norm are known. `looks` are the census's. If `unchanged`, the model got our own
    rows. `distance` is that of the loop's gradient from ours, where only rounding should part them.
    A `fixed_change` parts the loop's batch from ours, though nothing random was drawn. It
    `alters_some` if that leaves other rows as they are.
    Unless `direct`, `forward` itself changes the rows, so the model's inputs identify none.
    A step is `unrepeated` if none of ours gave its gradient, as none can if the loss is `random`.
    It seems `altered` if that is not merely because its batch was not found.
    The loop's loss has a `dormant` term if that added nothing to this step's gradient.
    So many of our rows were `retargeted`: given other targets.
    `differences`, `noise`, `easier` and `stands_out` are for `Resemblance`, and `regrouped` is for
    `Grouping`.
    `refusal` says why nothing should be measured, and `doubt` why the criteria do not hold.
    """

    passes: int = 0
    accumulate: int = 1
    batch_size: int | None = None
    factor: float | None = None
    later: float = 1.0
    uniform: bool = True
    clips_by_largest: bool = False
    norm: float = 0.0
    ratio: float | None = None
    preparation: list[float] | None = None
    refusal: str | None = None
    doubt: str | None = None
    rows: int | None = None
    smallest: int = 0
    distance: float | None = None
    tried: bool = False
    examined: bool = False
    looks: list[tuple[Any, ...]] = field(default_factory=list)
    unchanged: bool = False
    fixed_change: bool = False
    pieces: bool = False
    alters_some: bool = False
    direct: bool = True
    retargeted: int = 0
    unrepeated: bool = False
    altered: bool = False
    random: bool = False
    dormant: bool = False
    differences: list[float] = field(default_factory=list)
    noise: list[float] = field(default_factory=list)
    easier: bool = False
    stands_out: bool = False
    regrouped: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def count_batches(self, theirs: Sequence[Call], ours: Sequence[Call]) -> list[int]:
        """From the step's calls and ours on one batch. Returns the rows of each batch, if known."""
        rows = {call.batch: call.rows or 0 for call in theirs}
        distinct = len({call.digest for call in theirs}) // len({call.digest for call in ours})
        self.accumulate = max(1, min(len(rows), distinct))
        return list(rows.values()) if self.accumulate == len(rows) else []

    def count_rows(self, rows: Sequence[int], size: int, n: int) -> None:
        """Batches under our `size` are pieces of one, an epoch's last, or smaller."""
        self.rows, self.smallest = max(rows, default=None), min(rows, default=0)
        if not rows or not 0 < min(rows) <= max(rows) < size:
            return
        if sum(rows) % size == 0:
            self.accumulate = sum(rows) // size
        elif sum(rows) != n % size:
            self.batch_size = max(rows)

    def take_pieces_for_batches(self, rows: Sequence[int]) -> None:
        """As batch norm does."""
        self.accumulate, self.batch_size, self.pieces = len(rows), max(rows), True
