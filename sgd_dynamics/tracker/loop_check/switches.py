"""Finds a loss that the loop switches from step to step, by running one batch at fixed weights.

A loop may pick a path for each step or set a variable that the loss reads, and a model may count
its calls. The loop then descends the mean over the choices, but a measurement sees only the latest.
A schedule or a teacher drifts instead, so that neighbouring steps are more alike than distant ones.
"""

from contextlib import suppress

import torch
from torch import Tensor

from sgd_dynamics.tracker.loop_check.fingerprint import HARMLESS, Fingerprints
from sgd_dynamics.tracker.loop_loss import LoopLoss

# Steps to look at if nothing changes, before a first judgement, and at most.
QUIET, FEWEST, MOST = 6, 8, 16
# Neighbours' squared distance over that of all pairs is 1 for a switch, and under 0.55 for one
# jump or a drift.
EARLY_LEVEL, LEVEL = 0.8, 0.65


class Switches:
    """`found` says that the loss is switched. Unless `enabled`, nothing is looked at."""

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self.found, self._fingerprints = False, Fingerprints(loss) if enabled else None
        self._gradients: list[Tensor] = []

    def see(self) -> None:
        """Call it when a step has its gradient."""
        with suppress(Exception):  # The check or the first measurement says why.
            if self._fingerprints and self._look(self._fingerprints):
                return
        self._fingerprints, self._gradients = None, []

    def _look(self, fingerprints: Fingerprints) -> bool:
        """Returns whether to go on."""
        self._gradients.append(fingerprints.take())
        table = torch.stack(self._gradients).double()
        count, between = len(table), torch.pdist(table).square().mean()
        if not between > (HARMLESS * table[0].norm()) ** 2:
            return count < QUIET
        share = table.diff(dim=0).square().sum(1).mean() / between
        if count >= FEWEST and share > (LEVEL if count == MOST else EARLY_LEVEL):
            # Noise that no seed reaches also changes it without a step.
            change = (fingerprints.take() - table[-1]).square().sum()
            self.found = bool(change < between / 100)
            return False
        return count < MOST
