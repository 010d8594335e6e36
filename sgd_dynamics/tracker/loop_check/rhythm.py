"""Tells kinds of steps apart by how many operations autograd recorded, which costs nothing.

A step with a penalty that is added now and then, or with a batch that was run and dropped, has
another count than the rest. That is known only afterwards, so its return is waited for.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sgd_dynamics import torch_private

MOST_KINDS = 32
PATIENCE = 32  # Steps of waiting for a kind whose return cannot be foreseen.


@dataclass
class Kind:
    """It came at steps `first` and `last`, lately `gap` apart. `doubt` is what a check found."""

    first: int
    last: int
    gap: int
    examined: bool = False
    doubt: str | None = None

    @property
    def comes_and_goes(self) -> bool:
        return self.gap > 1


@dataclass
class Rhythm:
    """`waited` counts the steps that were watched for a kind, and `checks` those then examined."""

    kinds: dict[int, Kind] = field(default_factory=dict)
    waited: int = 0
    checks: int = 0

    def __post_init__(self) -> None:
        self._mark: int | None = None

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Rhythm":
        kinds = {count: Kind(**kind) for count, kind in state.get("kinds", {}).items()}
        return cls(**{**state, "kinds": kinds})

    def begin(self) -> None:
        """Call it when all our own work between two steps is done."""
        self._mark = torch_private.operations_recorded()

    def spoil(self) -> None:
        """Our own work has come between, so the present step's count says nothing."""
        self._mark = None

    def see(self, step: int) -> Kind | None:
        """Call it when the step has its gradient."""
        if self._mark is None:
            return None
        count = torch_private.operations_recorded() - self._mark
        if kind := self.kinds.get(count):
            # What was doubted once, and taken for a single odd step, is worth a second check.
            kind.examined &= not (kind.doubt and kind.last == kind.first < step - 1)
            kind.gap, kind.last = step - kind.last, step
        elif len(self.kinds) < MOST_KINDS:
            kind = self.kinds[count] = Kind(step, step, step)
        return kind

    def awaits(self, step: int) -> bool:
        """Whether to watch this step. The limits are for models whose every step is different."""
        new = [kind for kind in self.kinds.values() if not kind.examined]
        if not new or self.checks >= 6 + step // 1024:
            return False
        if any(step == kind.last + kind.gap for kind in new):
            return self.waited < 2 * PATIENCE + step // 64
        soon = any(step <= kind.last + PATIENCE for kind in new)
        return soon and self.waited < PATIENCE + step // 128

    def doubted(self, step: int, span: int) -> bool:
        """Whether a kind with a doubt has come within its own gap, or within `span` steps."""
        kinds = (kind for kind in self.kinds.values() if kind.doubt and kind.comes_and_goes)
        return any(step - k.last <= max(span, min(k.gap, k.last - k.first)) for k in kinds)
