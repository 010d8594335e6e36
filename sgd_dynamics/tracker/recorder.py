"""Makes one record of a run: from the data as it is now, and with what is known against it."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sgd_dynamics.callbacks import Callback
from sgd_dynamics.callbacks.values import report_failure
from sgd_dynamics.objective import Objective
from sgd_dynamics.run.history import CHANGED, REDEFINED
from sgd_dynamics.tracker.axes import EITHER
from sgd_dynamics.tracker.caveats import ENDS_SHORT
from sgd_dynamics.tracker.journal import Journal
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.measurement import Measurement, Moment, distrust, measure
from sgd_dynamics.tracker.untracked import Untracked

MARKED = "The records of such steps are marked by loop/differs, and no event rests on them."
REREAD = f"{CHANGED}: it changed during the run."
STALE_WORKERS = (
    "The data set has changed and is measured as it is now, but the loader's persistent workers "
    "may still train on their old copies. Pass persistent_workers=False to the loader."
)
STREAM_MOVED = "The stream moved on during the run, so each record is of its state at that step."


class Recorder:
    """`state` is the callbacks' memory. While `refreshed`, the data is not read again."""

    def __init__(
        self,
        loss: LoopLoss,
        journal: Journal,
        callbacks: Sequence[Callback],
        accuracy: float,
        seed: int,
    ) -> None:
        self.state: dict[str, Any] = {}
        self.refreshed = False
        self._loss, self._journal, self._callbacks = loss, journal, callbacks
        self._accuracy, self._seed = accuracy, seed
        self._unread, self._untracked = False, Untracked(loss.model)
        self._clock: float | None = None

    def measure(
        self, objective_on: Callable[..., Objective], moment: Moment, doubt: str | None
    ) -> Measurement:
        """Call `refresh` first. `doubt` says why the loop does not descend this objective."""
        run, sizes, draws = self._journal.run, self._loss.sizes(), self._loss.data.draws
        with self.timed():
            measurement = measure(
                objective_on,
                self._callbacks,
                run,
                replace(moment, sizes=sizes | ({"n": draws} if draws else {})),
                self.state,
                accuracy=self._accuracy if sizes.get("fresh", run.setting.fresh) else None,
                seed=self._seed,
                together=self._loss.together,
            )
        self.refreshed = False
        if measurement.failed:
            self._loss.forget()
        run.note(*self._loss.data.notes, *[EITHER] * (self._loss.axis == "either"))
        if self._loss.habits.rows:
            run.withdraw(ENDS_SHORT)
        if self._loss.redefinition.found:
            run.note(f"{REDEFINED}: it changed during the run, as under a schedule or a teacher.")
        self.look_for_untracked_weights()
        if doubt:
            self.warn(f"{doubt} {MARKED}")
        if doubt or self._unread:
            distrust(measurement.record)
        for name in ("n", "batch_size"):
            if name in sizes and sizes[name] != getattr(run.setting, name):
                measurement.record[f"loop/{name}"] = float(sizes[name])
        return measurement

    def refresh(self) -> bool:
        """Take the data as it is now, and return whether it has changed."""
        # A stream that training has just begun would give its next epoch.
        if self.refreshed or (self._loss.data.streams and not self._journal.run.records):
            return False
        before = self._loss.data.examples.population
        self.refreshed, self._unread, run = True, False, self._journal.run
        try:
            changed = self._loss.refresh()
        except Exception as error:
            self._unread, cause = True, report_failure("Reading the data again", error)
            run.doubt(f"The data could not be read again, and may have changed: {cause}")
            return False
        if changed and run.records and self._loss.keeps_workers:
            self.warn(STALE_WORKERS)
        elif changed and run.records:
            data = self._loss.data
            moved_on = data.streams and data.examples.population == before
            run.note(STREAM_MOVED if moved_on else REREAD)
        elif changed:
            run.setting = self._loss.setting()
        return changed

    def look_for_untracked_weights(self) -> None:
        for doubt in self._untracked.look(self._loss.weights):
            self.warn(doubt)

    def warn(self, doubt: str) -> None:
        """Warn once, and put it first in the verdict."""
        if doubt not in (doubts := self._journal.run.doubts):
            warnings.warn(doubt, RuntimeWarning, stacklevel=2)
            doubts.insert(0, doubt)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Count the time as spent on measuring."""
        start, seconds = time.perf_counter(), self._journal.run.seconds
        yield
        end, since = time.perf_counter(), self._clock or start
        seconds["measuring"] = seconds.get("measuring", 0.0) + end - start
        seconds["total"], self._clock = seconds.get("total", 0.0) + end - since, end
