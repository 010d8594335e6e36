"""Keeps a folder in step with a run in memory, through resumes and failed writes."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from sgd_dynamics.run import folder
from sgd_dynamics.run.lock import FolderInUse, hold_folder
from sgd_dynamics.run.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sgd_dynamics.run.board import Board

FIRST_OVERVIEW = 16
# The lock keeps other processes out. Within this one, as when a notebook's cell is run again, a
# writer that resumes the run takes the folder over.
_WRITERS: WeakValueDictionary[Path, "RunWriter"] = WeakValueDictionary()


class RunWriter:
    """Writes nothing until the first `write`, so that a set-up that fails leaves no run behind.

    `identity` tells this run from any other. `resumable` says that a state of it has been handed
    out: a folder without that mark can be refused at once, since nothing could continue it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._board: Board | None = None
        self._lock: ExitStack | None = None
        self._superseded = False
        self._written = 0  # The folder agrees with this many of the run's first records.
        self._watched = 0  # And, unless it is stale, with this many watched rows.
        self._stale = True  # It may hold others after those.
        self._described = False
        if path.is_file():
            raise NotADirectoryError(f"log_dir {path} is a file. Name a folder.")
        if folder.holds_run(path):
            with hold_folder(path):
                if not _header(path).get("resumable"):
                    raise self._refusal()

    def claim(self, identity: str, run: Run) -> None:
        """Take the folder for `run`, unless it holds another. An empty one waits for `write`."""
        if not (self._lock or self._superseded) and folder.holds_run(self.path):
            self._take(identity, run)

    def _take(self, identity: str, run: Run) -> None:
        with ExitStack() as stack:
            stack.enter_context(hold_folder(self.path))
            if folder.holds_run(self.path):
                if _header(self.path).get("id") != identity:
                    raise self._refusal()
                stored = [record["step"] for record in folder.load_run(self.path).records]
                pairs = zip(stored, run.records, strict=False)
                agreeing = [step == record["step"] for step, record in pairs]
                self._written = [*agreeing, False].index(False)
            if (earlier := _WRITERS.get(self.path.resolve())) and earlier is not self:
                earlier._superseded = True
                earlier.release()
            _WRITERS[self.path.resolve()], self._lock = self, stack.pop_all()

    def keep(self, count: int) -> None:
        """Note that only the first `count` records are as they were."""
        if count < self._written:
            self._written, self._stale = count, True

    def write(
        self, run: Run, figures: Mapping[str, "Figure"], identity: str, resumable: bool
    ) -> None:
        """Bring the folder up to date. `figures` belong to the last record."""
        if self._superseded:
            raise FolderInUse(f"A newer tracker has taken over {self.path}.")
        if not self._lock:
            self._take(identity, run)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            folder.write_header(self.path, run, identity=identity, resumable=resumable)
            self._write_rows(run)
            self._write_board(run, figures)
        except BaseException:
            # Half a line or half an event may be on disk: the next write starts afresh.
            self._stale = True
            with suppress(OSError):
                self._close_board()
            raise
        self._written, self._watched, self._stale = len(run.records), len(run.watched), False
        if run.outcome != "running" and self._board is None:
            self.release()  # A closed tracker has handed out its state.

    def finish(self, run: Run, step: int) -> None:
        """After the last `write`: add the verdict, and let go of the folder."""
        try:
            if self._board is not None:
                self._describe(self._board, run)
                self._board.add_text("verdict", str(run.summary()), step)
                self._board.add_overview(run, step)
        finally:
            self.release()

    def release(self) -> None:
        """Let go of the event file and the lock."""
        lock, self._lock = self._lock, None
        with lock or ExitStack():
            self._close_board()

    def _close_board(self) -> None:
        board, self._board = self._board, None
        if board is not None:
            board.close()

    def _write_rows(self, run: Run) -> None:
        if self._stale:
            folder.write_rows(self.path, run)
            return
        for record in run.records[self._written :]:
            folder.append_record(self.path, record)
        for row in run.watched[self._watched :]:
            folder.append_watched(self.path, row)

    def _write_board(self, run: Run, figures: Mapping[str, "Figure"]) -> None:
        from sgd_dynamics.run.board import Board

        records, watched = run.records[self._written :], run.watched[self._watched :]
        if not (records or watched or self._stale):
            return
        board = self._board = self._board or Board(self.path)
        if self._stale:
            start = run.records[self._written - 1]["step"] + 1 if self._written else 0
            board.rewind(start)
            watched = [row for row in run.watched if row["step"] >= start]
            if not start:
                board.add_layout()
        for row in sorted([*watched, *records], key=itemgetter("step")):
            board(row)
        # Under a warm-up, the rate to list is known only once it has stopped rising.
        if len(run.records) > 1 and 0 < run.records[-2]["lr"] >= run.records[-1]["lr"]:
            self._describe(board, run)
        # Drawing costs as much as a small measurement, so it gets ever rarer.
        if records and len(run.records) >= FIRST_OVERVIEW and len(run.records).bit_count() == 1:
            board.add_overview(run, run.records[-1]["step"])
        for key, figure in figures.items():
            board.add_figure(key, figure, run.records[-1]["step"])
        board.flush()

    def _describe(self, board: "Board", run: Run) -> None:
        if not self._described:
            board.add_hyperparameters(run)
            self._described = True

    def _refusal(self) -> FileExistsError:
        return FileExistsError(
            f"{self.path} already holds a run. Choose another log_dir, or continue that run by "
            "passing its saved state to tracker.load_state_dict() before the first step."
        )


def _header(path: Path) -> dict[str, object]:
    """The folder's header, or nothing if it is not one that this release wrote."""
    try:
        return folder.read_header(path)
    except (FileNotFoundError, ValueError):
        return {}
