"""Sets the loop's loss beside ours at the same weights, for many steps in a row.

A step that cannot be repeated says little, since batches' losses scatter. So this begins only where
a record's loss is unlike that of the steps before it, and then costs a forward pass for each step.
"""

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, stdev

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.run import Run
from sgd_dynamics.stability import Setting
from sgd_dynamics.stability.readings import readings
from sgd_dynamics.tracker.loop_check.chance import departs
from sgd_dynamics.tracker.loop_check.level import LATEST, lately
from sgd_dynamics.tracker.loop_loss import LoopLoss

FEWEST_STEPS, MOST_STEPS = 12, 256
MOST_EXAMPLES = 16_384  # that are read for our side
HARMLESS = 0.05  # of the loss
EXPLAINED = 0.75  # It ends once the steps cannot explain this share of what began it.


@dataclass
class Pairing:
    """`differences` are those since step `began`, and are None unless steps are being paired.

    `loss` is the record's at that step, `gap` its distance from the steps' before it, and `spread`
    how much one example's differs from it. The loop's was `found` to be higher or lower by so much.
    """

    differences: list[float] | None = None
    began: int = 0
    loss: float = 0.0
    gap: float = 0.0
    spread: float = 0.0
    found: float = 0.0

    def __post_init__(self) -> None:
        self._groups: list[Batch] = []

    def consider(self, run: Run, examples: int) -> None:
        """Call it after a measurement. It begins at most once while the run's length doubles."""
        for step, value, stderr in readings(run.records[-1:], "probe/loss"):
            # A few steps scatter, and many lag behind a falling loss.
            for steps in (LATEST, max(LATEST, step // 4)):
                gap = _telling(lately(run, step, steps) - value, run.setting)
                chance = stderr * (1 + examples / (steps * run.setting.batch_size)) ** 0.5
                if gap > HARMLESS * abs(value) + 2 * chance and step >= 2 * self.began:
                    self.differences, self.began = [], step
                    self.loss, self.gap, self.spread = value, gap, stderr * examples**0.5

    def see(self, loss: LoopLoss, step: int, theirs: float) -> None:
        """Call it when a step has its gradient, with the loss that it descends."""
        with suppress(Exception):  # The next measurement says why a pass fails.
            size = loss.groups[0].size
            if not self._groups:
                ours = loss.data.measured(min(MOST_STEPS * size, MOST_EXAMPLES))
                self._groups = [group for group in ours.groups() if group.size == size]
            own = loss.forward_only(None).now(self._groups[step % len(self._groups)], step)
            seen = self.differences = [*(self.differences or ()), theirs - own]
            if len(seen) < FEWEST_STEPS or self._is_open(seen, size, loss.setting()):
                return
        self.end()

    def end(self) -> None:
        self.differences, self._groups = None, []

    def _is_open(self, seen: list[float], size: int, setting: Setting) -> bool:
        excess, harmless = _telling(fmean(seen), setting), HARMLESS * abs(self.loss)
        shared = 4 * self.spread / (size * len(self._groups)) ** 0.5
        if excess > 0 and departs([[one] for one in seen], harmless, shared):
            self.found = fmean(seen)
        # The steps so far may all have lacked a rare kind of example.
        stderr = max(stdev(seen), self.spread / size**0.5) / len(seen) ** 0.5
        possible = excess + 2 * stderr > max(2 * harmless, EXPLAINED * self.gap)
        return possible and not self.found and len(seen) < MOST_STEPS


def _telling(difference: float, setting: Setting) -> float:
    """A shuffled epoch's loss is higher anyway, as its examples have not been seen for a while."""
    return abs(difference) if setting.replacement else -difference
