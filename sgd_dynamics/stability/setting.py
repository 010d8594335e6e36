"""The facts about a run that decide which criteria apply to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

UpdateKind = Literal["plain", "momentum", "adaptive", "other", "unknown"]


@dataclass(frozen=True)
class Setting:
    """A run's sizes, its order of examples and its kind of optimizer.

    `batch_size` is b, the examples behind one optimizer step over all ranks and accumulated
    batches; `steps_per_epoch` is k; `examples` is how many of the `n` examples are measured.
    `update` is "plain" or "momentum" for SGD, "adaptive" under a preconditioner, "other" for any
    other known rule, and "unknown" without one.

    With `fresh`, each measurement draws a sample of its own, of at most `examples`. `uniform` is
    False for an order whose batches are not random samples of the data. `edition` is 1 for a run
    that release 0.1.0 began, whose events are judged as they were then. `formula` is the
    threshold's, for a legend.
    """

    n: int
    batch_size: int
    steps_per_epoch: int
    examples: int
    scheme: str
    replacement: bool
    optimizer: str
    update: UpdateKind
    fresh: bool = False
    uniform: bool = True
    edition: int = 2
    formula: str = ""

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> Self:
        """The setting that any release stored as these fields."""
        return cls(**{"edition": 1, **fields})

    @property
    def full_batch(self) -> bool:
        return self.batch_size >= self.n and not self.replacement

    @property
    def short_batch(self) -> int | None:
        """The examples in an epoch's last batch, if they are at most half a batch."""
        rest = self.n - (self.steps_per_epoch - 1) * self.batch_size
        return rest if self.steps_per_epoch > 1 and 0 < rest <= self.batch_size // 2 else None

    def obstacle(self, event: str) -> str | None:
        """Why `event` does not apply to this run, or None if it does."""
        if self.update == "unknown":
            return f"no threshold is known for {self.optimizer}"
        if event == "edge_of_stability":
            return None
        is_sgd = self.update in ("plain", "momentum")
        if is_sgd and not self.uniform:
            return "it assumes a uniformly shuffled order"
        if event == "break_even" and self.edition > 1:
            return None if is_sgd else "it is about SGD"
        if event != "proposition_8":
            return None if self.update == "plain" else "it is defined for plain SGD"
        if not is_sgd:
            return "it is about SGD"
        if self.replacement:
            return "it is about sampling without replacement"
        if self.steps_per_epoch < 2:
            return "it needs at least two steps an epoch"
        return None
