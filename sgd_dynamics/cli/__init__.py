"""The `sgd-dynamics` command.

Each subcommand is a module of this package with a dataclass `Options` and a function
`run(options)` that returns the exit code. It imports torch inside `run`, to keep `--help` quick.
If it has `defaults(options)` and that returns options, such as a checkpoint's, they stand in for
the flags that were not given.
"""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from sgd_dynamics import __version__
from sgd_dynamics.cli.parsing import parse

PROGRAM = "sgd-dynamics"
COMMANDS = {
    "train": "Train a classifier while measuring its curvature and stability.",
    "compare": "Train twins by each scheme and by GD, and find where they part.",
    "sweep": "Train over a grid of options, on this machine or on Slurm.",
    "audit": "Measure how well an order of examples mixes, and say what to change.",
    "measure": "Measure saved checkpoints, also while training goes on.",
    "report": "Write a web page, figures and a table for a run, a comparison or a sweep.",
    "reproduce": "Measure a published result again, and print the claim beside it.",
}
DIVERGED, BAD_INPUT, FAILED, INTERRUPTED = 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code. Whatever goes wrong becomes one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every console's encoding has Greek letters, and a verdict must not fail on that.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(*(sys.argv[1:] if argv is None else argv) or ["--help"])
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if os.environ.get("SGD_DYNAMICS_DEBUG"):
            raise
        return _complain(error)


def _dispatch(name: str, *arguments: str) -> int:
    if name in ("-h", "--help", "--version"):
        print(f"{PROGRAM} {__version__}" if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        raise ValueError(f"Unknown command {name!r}. Choose from: {', '.join(COMMANDS)}.")
    command, prog = import_module(f"{__name__}.{name}"), f"{PROGRAM} {name}"
    options = parse(command.Options, arguments, prog)
    if hasattr(command, "defaults") and (default := command.defaults(options)):
        options = parse(command.Options, arguments, prog, default)
    try:
        with _messages_on_stderr():
            return command.run(options)
    except SystemExit as stop:
        raise RuntimeError(f"Code that the command ran called sys.exit({stop.code!r})") from stop


def _overview() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: {PROGRAM} COMMAND [OPTIONS]\n\n"
        "What is SGD doing to your network? Shuffling, curvature and stability for PyTorch.\n\n"
        f"commands:\n{commands}\n\n"
        f"`{PROGRAM} COMMAND --help` lists a command's options.\n"
        f"`{PROGRAM} train` alone makes a short run that needs no download."
    )


def _complain(error: Exception) -> int:
    message = " ".join(str(error).splitlines()).rstrip(".")
    cause = getattr(error, "errno", None)
    if cause in (errno.EPIPE, errno.ENOSPC):
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and print a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    code = FAILED
    if cause in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        message += ". Make room on the disk. What was saved before is whole, and can be resumed"
    elif isinstance(error, MemoryError) or re.search("out of memory|allocate memory", message):
        message = f"Out of memory ({message[:200]}). Lower --batch-size, --width or --train-size"
    elif isinstance(error, ValueError | OSError) and cause != errno.EPIPE:
        code = BAD_INPUT
    else:
        message = f"{type(error).__name__}: {message[:500]}. SGD_DYNAMICS_DEBUG=1 shows where"
    print(f"{PROGRAM}: error: {message}{'' if message.endswith('?') else '.'}", file=sys.stderr)
    return code


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("sgd_dynamics"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
