"""Tells a lasting change of the loop's batches or its factor from a single odd step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from sgd_dynamics.tracker.loop_check.findings import Findings
from sgd_dynamics.tracker.loop_loss import LoopLoss

# A factor has changed if it is this far from ours, and lasts if two steps agree this well.
CHANGED, LASTS, NEAR = 0.05, 0.01, 0.25
RECENT = 32
Turn = tuple[int, tuple[Any, ...]]  # A step and its `Shape`, as plain values.


class Shape(NamedTuple):
    """A step's backward passes, its batches, their size, and its factor on the loss, if known.

    It is `short` if it has fewer examples than those that are measured, as an epoch's last may.
    """

    passes: int
    accumulate: int
    size: int
    factor: float | None
    short: bool = False

    @classmethod
    def measured(cls, loss: LoopLoss) -> "Shape":
        accumulate = int(min(loss.data.accumulate, loss.batches))
        size = loss.data.examples.batch_size or loss.groups[0].size
        return cls(loss.passes, accumulate, size, loss.factor * loss.rate_factor)

    @classmethod
    def seen(cls, findings: Findings, first: Findings, loss: LoopLoss) -> "Shape":
        size = (ours := cls.measured(loss)).size
        if not loss.data.examples.given:  # Else the loop's batches differ in size anyway.
            # Without a factor the batch was not found, and the model may get several views of it.
            by_rows = not findings.factor and (first.rows or math.inf) <= size
            size = findings.batch_size or max(size, (findings.rows or 0) * by_rows)
        factor = findings.factor and findings.factor * first.later
        accumulate = int(min(findings.accumulate, loss.batches))
        short = 0 < findings.smallest < ours.size and not loss.data.examples.given
        short = short or accumulate < ours.accumulate
        return cls(findings.passes, accumulate, size, factor, short)

    def is_like(self, other: "Shape", tolerance: float = CHANGED) -> bool:
        ratio = self.factor / other.factor if self.factor and other.factor else 1
        return self[:3] == other[:3] and math.isclose(ratio, 1, rel_tol=tolerance)

    def is_near(self, other: "Shape") -> bool:
        """In the examples of a step, and in its factor."""
        ratios = [self.accumulate * self.size / (other.accumulate * other.size)]
        ratios += [self.factor / other.factor] if self.factor and other.factor else []
        return all(math.isclose(ratio, 1, rel_tol=NEAR) for ratio in ratios)

    def exceeds(self, other: "Shape") -> bool:
        """No epoch's last step does."""
        return self.accumulate > other.accumulate or self.size > other.size

    def __str__(self) -> str:
        batches = "one batch" if self.accumulate == 1 else f"{self.accumulate} batches"
        scaled = self.factor is not None
        factor = f", and descends {self.factor:.3g} times the loss" if scaled else ""
        return f"takes {batches} of {self.size} examples{factor}"


def turns(earlier: Sequence[Turn], step: int, seen: Shape) -> list[Turn]:
    """The recent steps that were far from the one checked before them."""
    recent = [turn for turn in earlier[:-1] if turn[0] > step - RECENT] + list(earlier[-1:])
    same = recent and seen.is_near(Shape(*recent[-1][1]))
    return recent if same else [*recent, (step, tuple(seen))]


def take_turns(recent: Sequence[Turn]) -> bool:
    """Whether steps have twice gone back to a former shape, which no schedule does so soon."""
    shapes = [Shape(*shape) for _, shape in recent]
    return sum(any(map(one.is_near, shapes[:i])) for i, one in enumerate(shapes)) >= 2


def lasting(shapes: Sequence[Shape]) -> bool:
    return len(shapes) > 1 and shapes[-1].is_like(shapes[-2], LASTS)


def drifting(shapes: Sequence[Shape], ours: Shape) -> bool:
    """Whether the factor has moved away, and moves on by a little at each step."""
    steady = all(one.is_like(other) for one, other in pairwise(shapes))
    return steady and all(one.factor and one[:3] == ours[:3] for one in shapes)


def follow(loss: LoopLoss, shape: Shape) -> bool:
    """Measure steps of this shape from now on, if the loss of such a step is known."""
    before, old = loss.habits, Shape.measured(loss)
    if not shape.factor and shape.accumulate != old.accumulate:
        return False
    size = before.batch_size if shape.size == old.size else shape.size
    habits = replace(before, passes=shape.passes, accumulate=shape.accumulate, batch_size=size)
    loss.follow(replace(habits, factor=shape.factor or before.factor))
    if shape.size != old.size and loss.groups[0].size != shape.size:  # They cannot be cut anew.
        loss.follow(before)
        return False
    return True
