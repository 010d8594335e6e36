"""Whether the loss becomes another function during a run, as under a curriculum or a warm-up."""

from contextlib import suppress

from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.batch import Batch

NOTICEABLE = 0.1  # of the largest loss so far
DRAWS, DEVIATIONS = 6, 4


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
            before, after = (loss.along(theta, [0.0], [batch]) for loss in losses)
            self.steady = before.allclose(after)
            if not self.found:
                self._largest = max(self._largest, abs(float(before)))
            if self.steady or self.found:
                return
            # A generator of the model's own has moved on, so the two may have other noise.
            before, after = (loss.along(theta, [0.0], [batch] * DRAWS) for loss in losses)
            change = float((after - before).mean())
            if abs(change) > DEVIATIONS * float((after - before).std()):
                self._change += change
