"""Which step is measured next: the grid's, or an earlier one after a spike."""

import math

from torch import nn

from sgd_dynamics.stability import Setting
from sgd_dynamics.tracker.grid import Every, make_grid

# Spikes may cause this many measurements, and one more for every two on the grid.
FREE_SPIKES = 3


class Schedule:
    """`next_step` is infinite until the first `plan`. `spike_step` is the latest for a spike."""

    def __init__(self, every: Every, setting: Setting, model: nn.Module, accuracy: float) -> None:
        self._every, self._model, self._accuracy = every, model, accuracy
        self.next_step, self.spikes_measured = math.inf, 0
        self.spike_step: float | None = None
        self.fit(setting)

    def fit(self, setting: Setting) -> None:
        """Lay the grid out for a run of these sizes."""
        accuracy = self._accuracy if setting.fresh else None
        self.after = make_grid(self._every, setting, self._model, accuracy)

    def plan(self, step: int, earliest: int = 0) -> None:
        self.next_step = max(self.after(step), earliest)

    def answer_spike(self, step: int, records: int) -> None:
        """A list of steps is kept to exactly, since runs that are compared must line up."""
        listed = not isinstance(self._every, str | int | None)
        allowed = FREE_SPIKES + (records - self.spikes_measured) // 2
        if not listed and self.spikes_measured < allowed and self.next_step > step:
            self.spikes_measured += 1
            self.next_step = self.spike_step = step
