"""Sets the loop's loss beside ours at the same weights, for many steps in a row.

A step that cannot be repeated says little, since batches' losses scatter. So this begins only where
a record's loss is unlike that of the steps before it, and then costs a forward pass for each step.
"""

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, stdev

from sgd_dynamics.run import Run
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
            allowed = HARMLESS * abs(loss.value) + 2 * loss.stderr
            if abs(lately(run, loss.step) - loss.value) > allowed and loss.step >= 2 * self.began:
                self.differences, (self.began, self.loss, self.stderr) = [], loss

    def differs(self, loss: LoopLoss, step: int, theirs: float) -> bool:
        """Call it when a step has its gradient, with the loss that it descends."""
        seen, self.differences = self.differences, None
        if seen is None:
            return False
        with suppress(Exception):  # The next measurement says why a pass fails.
            groups = [group for group in loss.groups if group.size == loss.groups[0].size]
            seen.append(theirs - loss.forward_only(None).now(groups[step % len(groups)], step))
            if len(seen) >= FEWEST_STEPS:
                mean, harmless = fmean(seen), HARMLESS * abs(self.loss)
                # Late in a shuffled epoch come the examples that the model has not seen for long.
                telling = mean < 0 or loss.setting().replacement
                if departs([[one] for one in seen], harmless, 4 * self.stderr):
                    return telling
                reach = (abs(mean) if telling else -mean) + 2 * stdev(seen) / len(seen) ** 0.5
                if not reach > 2 * harmless or len(seen) == MOST_STEPS:
                    return False
            self.differences = seen
        return False
