"""Follows a division of the gradients after backward, which clipping may hide at first."""

from sgd_dynamics.tracker.journal import Journal
from sgd_dynamics.tracker.loop_check import LoopCheck, words
from sgd_dynamics.tracker.loop_check.gradients import rounded
from sgd_dynamics.tracker.loop_loss import LoopLoss, factor_note
from sgd_dynamics.tracker.watch import Watcher


def follow(
    loss: LoopLoss, check: LoopCheck, watcher: Watcher, journal: Journal, step: int
) -> str | None:
    """Call it before a measurement. It returns a warning if it has marked earlier records."""
    run, shrinking = journal.run, watcher.shrinking
    run.withdraw(words.ALL_CLIPPED)
    before = factor_note(loss.factor * loss.rate_factor)
    if shrinking.varies:
        check.doubt_division()
    elif shrinking.factor and check.follow_division(factor := rounded(shrinking.factor, 1e-4)):
        watcher.take_for_the_loss(run, factor)
        run.withdraw(before)
        run.note(factor_note(loss.factor * loss.rate_factor))
        if journal.distrust_after(shrinking.whole_at):
            return words.DIVIDED.format(factor=factor, step=step)
    elif shrinking.always and (loss.factor > loss.told_factor or loss.is_sum):
        run.note(words.ALL_CLIPPED)
    return None
