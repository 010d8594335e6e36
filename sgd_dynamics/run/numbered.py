"""A folder of its own for each run that is started in one place."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sgd_dynamics.run.folder import read_header


def new_folder(parent: Path, names: Iterator[str]) -> Path:
    """Make the first of the endless `names` that is not in `parent` yet."""
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        folder = parent / next(names)
        with suppress(FileExistsError):  # Of jobs that start together, only one can make it.
            folder.mkdir()
            return folder


def release_folder(folder: Path | None) -> None:
    """Remove a claimed folder, if nothing was written to it."""
    if folder:
        with suppress(OSError):
            folder.rmdir()


def claim_folder(parent: Path, identity: str | None) -> Path:
    """The folder of the run to resume, or else the first of dynamics, dynamics-2, … that is new."""
    for folder in parent.glob("dynamics*") if identity else ():
        with suppress(OSError, ValueError):
            if read_header(folder).get("id") == identity:
                return folder
    numbered = (f"dynamics-{number}" for number in itertools.count(2))
    return new_folder(parent, itertools.chain(["dynamics"], numbered))
