"""How much of the running loss's drop at the start of an epoch is memory of recent examples.

The running loss is taken on each batch just before it is trained on. When an epoch begins, those
examples were last seen more recently than the ones that ended the epoch before, so it drops. The
loss on fixed examples has no such step. Memory is the first drop minus the second.
"""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from scipy.special import stdtrit

from sgd_dynamics.tracker.watch.rows import Step

SHORTEST_EPOCH = 20
FIRST_EPOCHS = 4  # Their ends are all looked at, and later ones at least this many steps apart:
GAP = 512
CHANCE = 2e-4  # A drop is reported if scatter alone gives one as large so seldom.
FIXED_LOSS = "fixed loss"
_DROPS = ("running_drop", "fixed_drop", "memory")


def place(step: int, k: int) -> int | None:
    """The steps since the start of an epoch, from 1 − w to w for w = k/10, if it is looked at."""
    if k < SHORTEST_EPOCH:
        return None
    epoch, rest = divmod(step + _width(k) - 1, k)
    chosen = 0 < epoch <= FIRST_EPOCHS or (epoch and epoch % math.ceil(GAP / k) == 0)
    return rest + 1 - _width(k) if chosen and rest < 2 * _width(k) else None


def wants_fixed_loss(step: int, k: int) -> bool:
    """Twice on each side, evenly among the weights at which its running losses are taken."""
    at, width = place(step + 1, k), _width(k)
    near, far = width // 4, width - 1 - width // 4
    return at in (-far, -near, near + 1, far + 1)


def _width(k: int) -> int:
    return k // 10


@dataclass
class Staircase:
    """`running` and `fixed` are the losses around the present boundary, in order.

    `sums` has the sum and the sum of squares of each of the drops over the `count` boundaries, and
    `noise` the sum of the memory's variances as the scatter inside each side shows them.
    """

    running: list[float] = field(default_factory=list)
    fixed: list[float] = field(default_factory=list)
    count: int = 0
    sums: dict[str, list[float]] = field(default_factory=dict)
    noise: float = 0.0

    def see(self, step: Step, fixed: float | None, k: int) -> dict[str, Any]:
        """`fixed` is the loss on the fixed examples after this step. Returns a row's values."""
        values: dict[str, Any] = {}
        if fixed is not None:
            self.fixed.append(fixed)
        if (at := place(step.step, k)) is None:
            return values
        self.running.append(step.loss)
        if at < _width(k):
            return values
        running, fixed_losses, self.running, self.fixed = self.running, self.fixed, [], []
        complete = len(running) == 2 * _width(k) and len(fixed_losses) == 4
        if complete and all(map(math.isfinite, running + fixed_losses)):
            values |= self._add(running, fixed_losses)
        return values

    def alert(self, k: int) -> str | None:
        if not self.count:
            return None
        running, fixed, memory = (self.sums[name][0] / self.count for name in _DROPS)
        # A short epoch has few losses to tell the scatter from, so Student's t sets the bar.
        clear = stdtrit(2 * (_width(k) - 1) * self.count, 1 - CHANCE)
        if not min(running, memory) > clear * self._stderr():
            return None
        return (
            f"As an epoch begins, the batches' loss drops by {running:.2g}, and the loss on fixed "
            f"examples by {fixed:.2g}. The difference, {memory:.2g} ± {self._stderr():.1g}, is "
            "memory of recently seen examples. That needs no action, but is not progress."
        )

    def _add(self, running: list[float], fixed: list[float]) -> dict[str, float]:
        (running_drop, first), (fixed_drop, second) = _drop(running), _drop(fixed)
        self.count, self.noise = self.count + 1, self.noise + first + second
        values = {"staircase/epochs": float(self.count)}
        drops = (running_drop, fixed_drop, running_drop - fixed_drop)
        for name, drop in zip(_DROPS, drops, strict=True):
            total, squares = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [total + drop, squares + drop**2]
            values[f"staircase/{name}"] = (total + drop) / self.count
        return values | {"staircase/memory_stderr": self._stderr()}

    def _stderr(self) -> float:
        total, squares = self.sums["memory"]
        between = (squares - total**2 / self.count) / max(1, self.count - 1)
        return math.sqrt(max(between, self.noise / self.count) / self.count)


def _drop(losses: list[float]) -> tuple[float, float]:
    """The first half's mean minus the second's, and the variance of that."""
    half = len(losses) // 2
    before, after = losses[:half], losses[half:]
    variance = (statistics.variance(before) + statistics.variance(after)) / half
    return statistics.fmean(before) - statistics.fmean(after), variance
