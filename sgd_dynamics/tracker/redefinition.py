"""Whether the loss becomes another function during a run, as under a curriculum or a warm-up."""

from contextlib import suppress

from scipy.special import stdtrit
from torch import Tensor

from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.batch import Batch

NOTICEABLE = 0.1  # of the largest loss so far
DRAWS, SHARED_DRAWS, CHANCE = 6, 48, 1e-4


class Redefinition:
    """Adds up what the changes between measurements do to one batch's loss, at fixed weights."""

    def __init__(self) -> None:
        self._change = self._largest = 0.0
        self.steady = False  # Whether it is the same function as at the measurement before.
        self.scale = 1.0  # Steps have come to descend this multiple of the first ones' loss.

    @property
    def found(self) -> bool:
        return abs(self._change) > NOTICEABLE * self._largest or abs(self.scale - 1) > NOTICEABLE

    def see(self, earlier: Objective | None, now: Objective, batch: Batch) -> None:
        self.steady = False
        if earlier is None or earlier.slices != now.slices:
            return
        with suppress(Exception):  # The earlier model may not take the data as it is now.
            theta = earlier.theta
            losses = [one.forward_only() for one in (earlier, now.at(theta))]

            def under(draws: int) -> list[Tensor]:
                return [loss.along(theta, [0.0], [batch] * draws)[0] for loss in losses]

            # A change in the chance of a branch shows in only some draws.
            before, after = under(SHARED_DRAWS if now.shares_noise else 1)
            self.steady = before.allclose(after)
            if self.found:
                return
            self._largest = max(self._largest, abs(float(before.mean())))
            if self.steady:
                return
            # A generator of the model's own has moved on, so the two may have other noise.
            before, after = (before, after) if now.shares_noise else under(DRAWS)
            change, count = after - before, len(before)
            if change.mean().abs() > stdtrit(count - 1, 1 - CHANCE) * change.std() / count**0.5:
                self._change += float(change.mean())
