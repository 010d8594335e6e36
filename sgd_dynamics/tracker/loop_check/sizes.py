"""Large differences between the loop's loss on an unknown batch and ours on other batches.

Nothing is concluded unless `ours` agree among themselves, and the loop lies far from them and from
all `guesses` at its batch.
"""

from collections.abc import Sequence
from statistics import median

from sgd_dynamics.tracker.loop_check.gradients import FLOOR, norm
from sgd_dynamics.tracker.loop_check.replay import Trial

MARGIN, LAYER_MARGIN = 1.6, 10.0


def factor(theirs: Trial, ours: Sequence[Trial], guesses: Sequence[Trial]) -> float | None:
    """The factor on the loss, if the gradient has about the same."""
    losses, usual = [trial.loss for trial in ours], median(norm(t.gradient) for t in ours)
    if not (usual > 0 and _far(theirs.loss, losses, [trial.loss for trial in guesses], MARGIN, 2)):
        return None
    ratio = theirs.loss / median(losses)
    return ratio if ratio > 0 and 0.4 < norm(theirs.gradient) / usual / ratio < 2.5 else None


def odd_layer(
    theirs: Trial, ours: Sequence[Trial], guesses: Sequence[Trial]
) -> tuple[int, float] | None:
    """A layer that matters and whose gradient is of another order of size, with the ratio."""
    floors = FLOOR * norm(theirs.gradient), FLOOR * norm(ours[0].gradient)
    for index, layer in enumerate(theirs.gradient):
        known, guessed = ([float(t.gradient[index].norm()) for t in ts] for ts in (ours, guesses))
        size = float(layer.norm())
        matters = size > floors[0] or (size > 0 and known[0] > floors[1])
        if matters and _far(size, known, guessed, LAYER_MARGIN, 4):
            return index, size / median(known)
    return None


def _far(
    value: float, known: list[float], guessed: list[float], margin: float, spread: float
) -> bool:
    if not 0 < min(known) <= max(known) < spread * min(known):
        return False
    ranges = [(min(known), max(known)), *((guess, guess) for guess in guessed)]
    return not any(low / margin < value < high * margin for low, high in ranges)
