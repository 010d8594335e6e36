"""What becomes of each measurement: the run in memory, its folder and the user's loggers."""

import copy
import time
import uuid
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from sgd_dynamics.callbacks.values import report_failure
from sgd_dynamics.objective import untouched
from sgd_dynamics.run import Record, Run
from sgd_dynamics.run.writer import RunWriter
from sgd_dynamics.tracker.measurement import Measurement, distrust

Logger = Callable[[Record], object]
WRITE_SECONDS = 5.0  # Watched rows wait this long for the folder, unless a record comes first.


class Journal:
    """Adds measurements to `run`. Unless it `writes`, as on other ranks, they stay in memory.

    `identity` tells this run from any other in its folder, and `resumable` says that a state of it
    has been handed out.
    """

    def __init__(self, run: Run, loggers: Sequence[Logger] = (), writes: bool = True) -> None:
        self.run = run
        self.identity, self.resumable = uuid.uuid4().hex, False
        self._writer = RunWriter(run.path) if run.path and writes else None
        self._loggers = list(loggers) if writes else []
        self._unsent: list[Record] = []
        self._failing: set[int] = set()
        self._written_at = 0.0

    def claim(self) -> None:
        """Take the folder, unless it holds another run. Call it before the work of measuring."""
        if self._writer:
            self._writer.claim(self.identity, self.run)

    def resume(self, identity: str, run: Run) -> None:
        """Continue `run`. The next write cuts the folder back to it."""
        if self._writer:
            self._writer.claim(identity, run)
        self.run, self.identity, self.resumable = run, identity, True

    def add(self, measurement: Measurement, final: bool = True) -> None:
        """Keep a record, in place of any at its step or later.

        A logger cannot take a record back, so one that is not `final` waits for `send`.
        """
        record = measurement.record
        kept = self._cut(record["step"])
        self.run.records.append(record)
        self.run.note(*measurement.notes)
        self.run.doubt(*measurement.doubts)
        self.write(measurement.figures, strict=not kept)
        self._unsent.append(record)
        if final:
            self.send()

    def distrust_after(self, step: int) -> bool:
        """Mark the records of later steps, and return whether there are any."""
        return self.amend_after(step, distrust)

    def amend_after(self, step: int, change: Callable[[Record], None]) -> bool:
        kept = bisect_left(self.run.records, step + 1, key=itemgetter("step"))
        if not (later := self.run.records[kept:]):
            return False
        self.run.records[kept:] = marked = [dict(record) for record in later]  # States share them.
        for record in marked:
            change(record)
        self._unsent = marked[len(marked) - min(len(marked), len(self._unsent)) :]
        if self._writer:
            self._writer.keep(kept)
        self.write()
        return True

    def retract(self) -> None:
        """Drop every record, since they measured another function than training descends."""
        if self.run.records:
            self._cut(0)
            self._write({}, strict=False, end=None)

    def send(self) -> None:
        records, self._unsent = self._unsent, []
        for record in records:
            for index, logger in enumerate(self._loggers):
                self._log(index, logger, record)

    def write(
        self, figures: Mapping[str, Any] | None = None, strict: bool = False, end: int | None = None
    ) -> None:
        """Bring the folder up to date, with the verdict if the run is at its `end`, a step."""
        try:
            if self.run.records:
                self._write(figures or {}, strict, end)
        finally:
            if end is not None and self._writer:
                self._writer.release()

    def write_if_due(self) -> None:
        if self._writer and time.monotonic() > self._written_at + WRITE_SECONDS:
            self.write()

    def _cut(self, step: int) -> int:
        kept = bisect_left(self.run.records, step, key=itemgetter("step"))
        del self.run.records[kept:]
        self._unsent = [record for record in self._unsent if record["step"] < step]
        if self._writer:
            self._writer.keep(kept)
        return kept

    def _write(self, figures: Mapping[str, Any], strict: bool, end: int | None) -> None:
        if not self._writer:
            return
        self._written_at = time.monotonic()
        try:
            with untouched():  # TensorBoard and matplotlib are imported in here.
                self._writer.write(self.run, figures, self.identity, self.resumable)
                if end is not None:
                    self._writer.finish(self.run, end)
        except Exception as error:
            if strict:
                self.run.records.clear()
                raise
            self.run.note(f"Writing to log_dir failed: {report_failure('Writing the run', error)}")

    def _log(self, index: int, logger: Logger, record: Record) -> None:
        try:
            with untouched():  # A client may draw an id from the global random streams.
                logger(copy.deepcopy(record))
        except Exception as error:
            if index not in self._failing:
                self._failing.add(index)
                name = f"The logger {getattr(logger, '__name__', type(logger).__name__)}"
                cause = report_failure(name, error)
                self.run.note(f"{name} failed, first at step {record['step']:,}: {cause}")
