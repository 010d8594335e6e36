"""Sets the loop's loss beside ours at the same weights, for many steps in a row.

A step that cannot be repeated says little, since batches' losses scatter. So this begins only where
a record's loss is unlike that of the steps before it, and then costs a forward pass for each step.
"""

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, stdev

from sgd_dynamics.run import Run
from sgd_dynamics.stability import Setting
from sgd_dynamics.tracker.loop_check.chance import departs
from sgd_dynamics.tracker.loop_check.level import lately
from sgd_dynamics.tracker.loop_loss import LoopLoss

FEWEST_STEPS, MOST_STEPS = 12, 256
MOST_EXAMPLES = 16_384  # that are read for our side
HARMLESS = 0.05  # of the loss


@dataclass
class Pairing:
    """`differences` are those since step `began`, and are None unless steps are being paired.

    `loss` is the record's at that step, and `spread` how much one example's differs from it.
    The loop's loss was `found` to be higher or lower by so much.
    """

    differences: list[float] | None = None
    began: int = 0
    loss: float = 0.0
    spread: float = 0.0
    found: float = 0.0

    def consider(self, run: Run, examples: int) -> None:
        """Call it after a measurement. It begins at most once while the run's length doubles."""
        for step, value, stderr in run.readings("probe/loss")[-1:]:
            excess = _telling(lately(run, step) - value, run.setting)
            if excess > HARMLESS * abs(value) + 2 * stderr and step >= 2 * self.began:
                self.differences, self.began = [], step
                self.loss, self.spread = value, stderr * examples**0.5

    def see(self, loss: LoopLoss, step: int, theirs: float) -> None:
        """Call it when a step has its gradient, with the loss that it descends."""
        seen, self.differences = self.differences or [], None
        with suppress(Exception):  # The next measurement says why a pass fails.
            size = loss.groups[0].size
            ours = loss.data.measured(min(MOST_STEPS * size, MOST_EXAMPLES))
            groups = [group for group in ours.groups() if group.size == size]
            seen.append(theirs - loss.forward_only(None).now(groups[step % len(groups)], step))
            if len(seen) >= FEWEST_STEPS:
                excess, harmless = _telling(fmean(seen), loss.setting()), HARMLESS * abs(self.loss)
                shared = 4 * self.spread / len(ours) ** 0.5
                if excess > 0 and departs([[one] for one in seen], harmless, shared):
                    self.found = fmean(seen)
                # The steps so far may all have lacked a rare kind of example.
                stderr = max(stdev(seen), self.spread / size**0.5) / len(seen) ** 0.5
                if self.found or not excess + 2 * stderr > 2 * harmless or len(seen) == MOST_STEPS:
                    return
            self.differences = seen


def _telling(difference: float, setting: Setting) -> float:
    """A shuffled epoch's loss is higher anyway, as its examples have not been seen for a while."""
    return abs(difference) if setting.replacement else -difference
