"""One process at a time writes to a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

LOCK = ".lock"


class FolderInUse(FileExistsError):
    """Another process is writing to the folder."""


@contextmanager
def hold_folder(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make the folder and keep other processes out of it. This process may hold it many times.

    The lock is the operating system's, so it ends with the process, however that dies.
    """
    folder = Path(path).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, blocking=False, thread_local=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUse(
            f"Another process is writing to {path}. Wait for it, stop it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()
