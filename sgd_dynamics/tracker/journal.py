"""What becomes of each measurement: the run in memory, its folder and the user's loggers."""

import copy
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sgd_dynamics.callbacks.values import report_failure
from sgd_dynamics.objective import untouched
from sgd_dynamics.run import Record, Run
from sgd_dynamics.run.writer import RunWriter
from sgd_dynamics.tracker.measurement import Measurement

Logger = Callable[[Record], object]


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

    def note(self, *notes: str) -> None:
        self.run.notes += [note for note in dict.fromkeys(notes) if note not in self.run.notes]

    def claim(self) -> None:
        """Take the folder, unless it holds another run. Call it before the work of measuring."""
        if self._writer:
            self._writer.claim(self.identity, self.run)

    def resume(self, identity: str, run: Run) -> None:
        """Continue `run`. The next write cuts the folder back to it."""
        if self._writer:
            self._writer.claim(identity, run)
        self.run, self.identity, self.resumable = run, identity, True

    def add(self, measurement: Measurement) -> None:
        """Keep a record, in place of any at its step or later, and hand it to the loggers."""
        record = measurement.record
        earlier = [other for other in self.run.records if other["step"] < record["step"]]
        self.run.records[:] = [*earlier, record]
        self.note(*measurement.notes)
        if self._writer:
            self._writer.keep(len(earlier))
        self.write(measurement.figures, strict=not earlier)
        for logger in self._loggers:
            self._log(logger, record)

    def write(
        self, figures: Mapping[str, Any] | None = None, strict: bool = False, end: int | None = None
    ) -> None:
        """Bring the folder up to date, with the verdict if the run is at its `end`, a step."""
        if not (self._writer and self.run.records):
            return
        try:
            with untouched():  # TensorBoard and matplotlib are imported in here.
                self._writer.write(self.run, figures or {}, self.identity, self.resumable)
                if end is not None:
                    self._writer.finish(self.run, end)
        except Exception as error:
            if strict:
                self.run.records.clear()
                raise
            self.note(f"Writing to log_dir failed: {report_failure('Writing the run', error)}")

    def _log(self, logger: Logger, record: Record) -> None:
        try:
            with untouched():  # A client may draw an id from the global random streams.
                logger(copy.deepcopy(record))
        except Exception as error:
            name = getattr(logger, "__qualname__", type(logger).__name__)
            cause = report_failure(f"The logger {name}", error)
            if not any(note.startswith(f"The logger {name} ") for note in self.run.notes):
                self.note(f"The logger {name} failed, first at step {record['step']}: {cause}")
