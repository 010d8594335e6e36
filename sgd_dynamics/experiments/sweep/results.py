"""How one run of a sweep ended. A failure is a result too, so that it stops no other run."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from sgd_dynamics.experiments.config import TrainConfig

ERROR_FILE = "error.txt"


@dataclass(frozen=True)
class Result:
    """`status` is "finished", "diverged", "interrupted" or "failed"; `cause` says why it failed."""

    out: Path
    status: str
    cause: str = ""


def folder_of(config: TrainConfig) -> Path:
    return cast(Path, config.out)


def failure(config: TrainConfig, error: BaseException) -> Result:
    """The result for `error`, whose traceback is left in the run's folder."""
    out, cause = folder_of(config), f"{type(error).__name__}: {error}".splitlines()[0]
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / ERROR_FILE).write_text("".join(traceback.format_exception(error)), encoding="utf-8")
    except OSError as unwritten:
        cause += f" (and {ERROR_FILE} could not be written: {unwritten})"
    return Result(out, "failed", cause)


def without_exit(run: Callable[[TrainConfig], Result], config: TrainConfig) -> Result:
    """`run(config)` in a process that other runs need too, whatever a user's model calls."""
    try:
        return run(config)
    except SystemExit as error:
        return failure(config, error)
