"""Progress bars on standard error. One that opens inside another is drawn under it."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Protocol

# Importing rich draws from Python's random stream, which belongs to the user's script.
_stream = random.getstate()
from rich.console import Console  # noqa: E402
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn  # noqa: E402

random.setstate(_stream)

_LOSS_MEMORY = 20
QUIET_SECONDS = 30.0
# Bars stack only if they share a console.
_outer_console: ContextVar[Console | None] = ContextVar("console", default=None)


class Advance(Protocol):
    """Adds `advance` to the work done. A `note` replaces the text after the bar."""

    def __call__(self, advance: float = 1, note: str | None = None) -> None: ...


class Stepping(Protocol):
    step: int

    @property
    def steps_per_epoch(self) -> int: ...


@contextmanager
def progress_bar(
    description: str,
    total: float | None,
    shown: bool = True,
    *,
    delay: float = 0.0,
    done: float = 0,
    kept: bool = False,
) -> Iterator[Advance]:
    """A bar for `total` units of work, or for an unknown amount, of which `done` are behind.

    It is drawn only on a terminal or in a notebook, from the first advance after `delay` seconds,
    so quick work shows none. It vanishes at the end, unless it is `kept`: then a log file gets its
    last state too. A bar with a `delay` is for work that the user did not ask to see: until it is
    drawn, a line says what is going on after `QUIET_SECONDS`, and then ever more rarely.
    """
    console = _outer_console.get() or Console(stderr=True)
    drawn = kept or console.is_terminal or console.is_jupyter
    if not (shown and (drawn or delay)):
        yield lambda advance=1, note=None: None
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=4,
        transient=not kept,
        redirect_stdout=False,
    )
    task = bar.add_task(description, total=total, completed=int(done), note="")
    due = time.monotonic() + delay
    with ExitStack() as stack:
        stack.callback(_outer_console.reset, _outer_console.set(console))

        def remind(seconds: float) -> None:
            if not bar.live.is_started:
                doing = ", ".join(filter(None, [description, bar.tasks[0].fields["note"]]))
                console.print(f"{doing}: {seconds:.0f} s so far.", markup=False, highlight=False)

        if delay:
            stack.enter_context(_at_doubling_times(remind))

        def update(advance: float = 1, note: str | None = None) -> None:
            bar.update(task, advance=advance)
            if note is not None:
                bar.update(task, note=note)
            if drawn and not bar.live.is_started and time.monotonic() >= due:
                stack.enter_context(bar)

        update(0)
        yield update


@contextmanager
def _at_doubling_times(call: Callable[[float], None]) -> Iterator[None]:
    """Call it with the seconds so far, from another thread: one product may take minutes."""
    ended = threading.Event()

    def wait() -> None:
        past = 0.0
        while not ended.wait(seconds := past or QUIET_SECONDS):
            call(past := past + seconds)

    (thread := threading.Thread(target=wait, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def training_bar(
    loop: Stepping, epochs: int, *, shown: bool
) -> Iterator[Callable[[float, float | None], None]]:
    """Yield a function to call after each step with the batch's loss and the stability ratio."""
    recent: deque[float] = deque(maxlen=_LOSS_MEMORY)
    per_epoch = loop.steps_per_epoch
    with progress_bar("Training", epochs * per_epoch, shown, done=loop.step, kept=True) as advance:

        def show(loss: float, ratio: float | None) -> None:
            recent.append(loss)
            note = (
                f"epoch {loop.step / per_epoch:.1f}/{epochs} loss {sum(recent) / len(recent):.3g}"
            )
            advance(1, note if ratio is None else f"{note} stability ratio {ratio:.3g}")

        yield show if shown else lambda loss, ratio: None
