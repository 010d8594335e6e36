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

FEWEST_STEPS, MOST_STEPS = 12, 96
HARMLESS = 0.05  # of the loss


@dataclass
class Pairing:
    """`differences` are those since step `began`, and are None unless steps are being paired.

    `loss` and `stderr` are the record's at that step.
    """

    differences: list[float] | None = None
    began: int = 0
    loss: float = 0.0
    stderr: float = 0.0

    def consider(self, run: Run) -> None:
        """Call it after a measurement. It begins at most once while the run's length doubles."""
        for loss in run.readings("probe/loss")[-1:]:
            excess = _telling(lately(run, loss.step) - loss.value, run.setting)
            allowed = HARMLESS * abs(loss.value) + 2 * loss.stderr
            if excess > allowed and loss.step >= 2 * self.began:
                self.differences, (self.began, self.loss, self.stderr) = [], loss

    def differs(self, loss: LoopLoss, step: int, theirs: float) -> bool:
        """Call it when a step has its gradient, with the loss that it descends."""
        seen, self.differences = self.differences or [], None
        with suppress(Exception):  # The next measurement says why a pass fails.
            groups = [group for group in loss.groups if group.size == loss.groups[0].size]
            seen.append(theirs - loss.forward_only(None).now(groups[step % len(groups)], step))
            if len(seen) >= FEWEST_STEPS:
                excess, harmless = _telling(fmean(seen), loss.setting()), HARMLESS * abs(self.loss)
                if excess > 0 and departs([[one] for one in seen], harmless, 4 * self.stderr):
                    return True
                reach = excess + 2 * stdev(seen) / len(seen) ** 0.5
                if not reach > 2 * harmless or len(seen) == MOST_STEPS:
                    return False
            self.differences = seen
        return False


def _telling(difference: float, setting: Setting) -> float:
    """A shuffled epoch's loss is higher anyway, as its examples have not been seen for a while."""
    return abs(difference) if setting.replacement else -difference
