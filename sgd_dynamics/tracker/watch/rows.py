"""Sums steps up into the rows of `Run.watched`, whose windows grow with the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from sgd_dynamics.run import Record

SHORTEST, ROWS_PER_DOUBLING = 8, 32
LONE = 10  # times the mean loss of its window's other batches


class Step(NamedTuple):
    """A watched step. `norm` is the gradient's before clipping by `clip`. NaN is unknown."""

    step: int
    lr: float
    loss: float
    norm: float
    clip: float

    @property
    def overflowed(self) -> bool:
        """Whether the loss is not finite. Beside a finite gradient, NaN is a loss not seen."""
        return math.isinf(self.loss) or (math.isnan(self.loss) and not math.isfinite(self.norm))


def ends_window(step: int) -> bool:
    """Windows have 8 steps up to step 512, and then double in length whenever the step does."""
    return step % max(SHORTEST, 2 ** (step.bit_length() - 1) // ROWS_PER_DOUBLING) == 0


def lone_loss(rows: Sequence[Record], since: int) -> float:
    """The part of the mean loss after step `since` that lies in batches far above the rest."""
    total = steps = 0
    for row in takewhile(lambda row: row["step"] > since, reversed(rows)):
        if (count := row.get("steps/count", 0)) > 1 and "steps/loss" in row:
            worst = row["steps/loss_max"]
            rest = (count * row["steps/loss"] - worst) / (count - 1)
            total, steps = total + (worst - rest) * (worst > LONE * abs(rest)), steps + count
    return total / max(steps, 1)


@dataclass
class Window:
    """`totals` holds [count, sum, least, greatest] of the finite values of each quantity."""

    step: int = 0
    count: int = 0
    totals: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)

    def add(self, steps: list[Step]) -> None:
        self.step, self.count = steps[-1].step, self.count + len(steps)
        _, lr, loss, norm, clip = zip(*steps, strict=True)
        clipped = [float(factor < 1) for factor in clip if not math.isnan(factor)]
        columns = {"lr": lr, "loss": loss, "norm": norm, "clip": clip, "clipped": clipped}
        for name, column in columns.items():
            if values := list(filter(math.isfinite, column)):
                n, total, least, most = self.totals.get(name, (0, 0.0, math.inf, -math.inf))
                least, most = min(least, *values), max(most, *values)
                self.totals[name] = [n + len(values), sum(values, total), least, most]

    def row(self) -> Record:
        row: Record = {"step": self.step, "steps/count": self.count}
        for name, (n, total, least, most) in self.totals.items():
            keys = zip(_KEYS[name], (total / n, least, most), strict=True)
            row |= {f"steps/{key}": value for key, value in keys if key}
        return row | self.extra


# The keys of each quantity's mean, least and greatest value.
_KEYS = {
    "lr": (None, "lr_min", "lr_max"),
    "loss": ("loss", None, "loss_max"),
    "norm": ("gradient_norm", None, "gradient_norm_max"),
    "clip": ("clip_factor", None, None),
    "clipped": ("clipped", None, None),
}
