"""Which step is measured next: the grid's, or an earlier one after a spike or near an edge."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from sgd_dynamics.run import Run
from sgd_dynamics.stability import Setting, find_event
from sgd_dynamics.stability.events import AFTER_SPIKE, CRITERIA, EDGES, counted
from sgd_dynamics.tracker.grid import Every, make_grid

# Spikes may cause this many measurements, and one more for every two on the grid.
FREE_SPIKES = 3
# The default grid is too wide to show three measurements in a row at an edge. So a ratio of NEAR
# brings the next one forward, to an eighth of the steps so far but no less than SOONEST.
MOST_FOLLOW_UPS, NEAR, SOONEST = 4, 0.9, 16


class Schedule:
    """`next_step` is infinite until the first `plan`. `spike_step` is the latest for a spike."""

    def __init__(self, every: Every, setting: Setting, model: nn.Module, accuracy: float) -> None:
        self._every, self._model, self._accuracy = every, model, accuracy
        self.next_step, self.spikes_measured = math.inf, 0
        self.spike_step: float | None = None
        self._follow_ups: list[int] = []
        self._measured = 0
        self.fit(setting)

    def fit(self, setting: Setting, measured: int = 0) -> None:
        """Lay the grid out for a run of these sizes. More examples may have to be `measured`."""
        self._measured = measured or self._measured
        setting = replace(setting, examples=max(setting.examples, self._measured))
        accuracy = self._accuracy if setting.fresh else None
        self.after = make_grid(self._every, setting, self._model, accuracy)

    def plan(self, step: int, earliest: int = 0) -> None:
        added = (later for later in self._follow_ups if later > step)
        self.next_step = max(min([self.after(step), *added]), earliest)

    def follow_up(self, run: Run) -> None:
        """Call it after a planned measurement. Any `every` but the default is left as it is."""
        step = run.records[-1]["step"]
        sooner = step + max(SOONEST, step // 8)
        free = self._every is None and len(self._follow_ups) < MOST_FOLLOW_UPS
        if free and sooner < self.next_step and _near_an_unconfirmed_edge(run):
            self._follow_ups.append(sooner)
            self.next_step = sooner

    def answer_spike(self, step: int, records: int) -> None:
        """A list of steps is kept to exactly, since runs that are compared must line up."""
        listed = not isinstance(self._every, str | int | None)
        allowed = FREE_SPIKES + (records - self.spikes_measured) // 2
        if not listed and self.spikes_measured < allowed and self.next_step > step:
            self.spikes_measured += 1
            self.next_step = self.spike_step = step

    def state_dict(self) -> dict[str, Any]:
        state = {"spikes_measured": self.spikes_measured, "follow_ups": list(self._follow_ups)}
        return state | {"measured_examples": self._measured}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.spikes_measured = state.get("spikes_measured", 0)
        self._follow_ups = state.get("follow_ups", [])
        self._measured = state.get("measured_examples", 0)


def _near_an_unconfirmed_edge(run: Run) -> bool:
    """At the latest record. A confirmed edge ends the search for those listed after it."""
    record = run.records[-1]
    if record.get(AFTER_SPIKE) or not counted(run.setting, record):
        return False
    for event in EDGES:
        if find_event(event, run.setting, run.records).step is not None:
            return False
        if not run.setting.obstacle(event) and record.get(CRITERIA[event][0], 0) >= NEAR:
            return True
    return False
