"""Tells whether the loss is still the same function, by one batch's gradient under fixed noise."""

from torch import Tensor

from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.tracker.loop_check.replay import Replay
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.sketches import folded

HARMLESS = 0.05  # A relative change of a fingerprint that leaves the measured values as good.


class Fingerprints:
    """They are all taken at the weights of the first, and on the rest of the model as it is."""

    def __init__(self, loss: LoopLoss) -> None:
        self._loss = loss
        self._theta: Tensor | None = None

    def take(self, *batches: Batch) -> Tensor:
        """Of the last batch, after the model has run the others. The default is our first."""
        loss = self._loss
        with untouched(loss.trained[0].device):
            replay = Replay(loss, loss.trained, [], 1.0)
            self._theta = replay.theta = replay.theta if self._theta is None else self._theta
            return folded(replay.seeded_gradient(*(b.data for b in batches or loss.groups[:1])))
