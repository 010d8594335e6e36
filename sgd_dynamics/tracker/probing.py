"""The forward passes between measurements: the step probe, and the staircase's fixed loss."""

from collections.abc import Sequence
from typing import Any

import torch

from sgd_dynamics.callbacks import Callback, StepProbe
from sgd_dynamics.callbacks.values import report_failure, split_values
from sgd_dynamics.run import Run
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.measurement import Moment
from sgd_dynamics.tracker.watch.staircase import FIXED_LOSS, wants_fixed_loss

FIXED_BATCHES = 8


class Probing:
    """Runs the first `StepProbe` among the callbacks, if there is one. A failure ends it."""

    def __init__(self, loss: LoopLoss, callbacks: Sequence[Callback]) -> None:
        self._loss, self._failed = loss, False
        self._probe = next((one for one in callbacks if isinstance(one, StepProbe)), None)

    def needs_weights_before(self, step: int) -> bool:
        """An epoch's short last step is unlike the others, so the one before it stands in."""
        if self._probe is None or self._failed:
            return False
        own, following = self._probe.due(step), self._probe.due(step + 1)
        return (own and not self._is_short(step)) or (following and self._is_short(step + 1))

    def due(self, step: int, k: int, has_loss: bool) -> bool:
        fixed = has_loss and not self._failed and wants_fixed_loss(step, k)
        return fixed or self.needs_weights_before(step)

    def values(
        self, run: Run, moment: Moment, modes: tuple[bool, ...] | None, state: dict[str, Any]
    ) -> dict[str, Any]:
        """For the row of the step that has just ended. `state` is the callbacks' memory."""
        values: dict[str, Any] = {}
        try:
            loss, groups = self._loss.forward_only(modes), self._loss.groups
            if wants_fixed_loss(moment.step, k := run.setting.steps_per_epoch):
                # Each epoch's start has other examples, so that their errors average out.
                first = round(moment.step / k) * FIXED_BATCHES
                places = range(first, first + min(FIXED_BATCHES, len(groups)))
                fixed = [groups[place % len(groups)] for place in places]
                nowhere = torch.zeros_like(loss.snapshot.theta)
                values[FIXED_LOSS] = loss.along(nowhere, [0], fixed).mean()
            if self._probe and self.needs_weights_before(moment.step) and moment.weights_before:
                update = loss.change_since(moment.weights_before)
                batches, own = self._loss.data.accumulate, moment.batches
                values |= self._probe.probe(loss, update, moment.lr, groups, batches, own, state)
        except Exception as error:
            self._failed, cause = True, report_failure("The step probe", error)
            run.note(f"The step probe failed at step {moment.step:,}, and was stopped: {cause}")
        return split_values(values)[0]

    def _is_short(self, step: int) -> bool:
        setting = self._loss.setting()
        k, size = setting.steps_per_epoch, setting.batch_size
        in_epochs = k > 1 and not setting.replacement
        return in_epochs and step % k == 0 and 0 < setting.n - (k - 1) * size < size
