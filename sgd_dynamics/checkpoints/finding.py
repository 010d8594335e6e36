"""Which files and folders are checkpoints, and what their names say of their step."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

PathLike = str | os.PathLike[str]
Sources = PathLike | Iterable[PathLike] | Mapping[int, PathLike]

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
# A folder with one of these is one checkpoint, as Transformers and Accelerate write it.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
POLL_SECONDS = 2.0
_NOT_WEIGHTS = ("training_args.bin",)
_STEP = re.compile(r"(?:step|iter|iteration|update)s?[-_=]?(\d+)", re.IGNORECASE)
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)s?[-_=]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A checkpoint's file or folder. `step` is set where the user gave it.

    `stamp` changes whenever the checkpoint is written to.
    """

    path: Path
    stamp: str
    step: int | None = None

    def named_step(self, steps_per_epoch: int) -> int | None:
        """The step in the name: after "step" or "iter", after "epoch", or its only number."""
        name = self.path.name
        if found := _STEP.search(name):
            return int(found[1])
        if found := _EPOCH.search(name):
            return int(found[1]) * steps_per_epoch
        numbers = re.findall(r"(?<![a-zA-Z\d])\d+(?![a-zA-Z\d])", name)
        numbers = numbers or re.findall(r"(?:model|ckpt|checkpoint|weights)(\d+)", name)
        return int(numbers[0]) if len(numbers) == 1 else None


def find(sources: Sources) -> list[Source]:
    """The checkpoints that exist now. A folder is searched, but not its sub-folders' contents."""
    pairs: list[tuple[int | None, PathLike]]
    if isinstance(sources, str | os.PathLike):
        path = Path(sources).expanduser()
        pairs = [(None, one) for one in _in_folder(path)] if path.exists() else []
    elif isinstance(sources, Mapping):
        pairs = list(sources.items())
    else:
        pairs = [(None, one) for one in sources]
    found = []
    for step, name in pairs:
        path = Path(name).expanduser()
        try:
            found.append(Source(path, f"{_stamp(path)} {step}", step))
        except FileNotFoundError:
            # Training may delete its older checkpoints from a folder at any moment.
            if not isinstance(sources, str | os.PathLike):
                raise FileNotFoundError(f"There is no checkpoint at {path}.") from None
    return found


def arrivals(sources: Sources, follow: bool | float) -> Iterator[list[Source]]:
    """All checkpoints at once or, when following, each once it has stopped changing."""
    if not follow:
        yield find(sources)
        return
    handed: set[Source] = set()
    before: list[Source] = []
    latest = time.monotonic()
    while True:
        new = [source for source in find(sources) if source not in handed]
        if settled := [source for source in new if source in before]:
            yield settled
            handed.update(settled)
        if new:
            latest = time.monotonic()
        elif follow is not True and time.monotonic() - latest >= follow:
            return
        before = new
        time.sleep(POLL_SECONDS if follow is True else min(POLL_SECONDS, follow))


def weight_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def _in_folder(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / "checkpoints").is_dir():
        return _in_folder(path / "checkpoints")
    children = sorted(child for child in path.iterdir() if not child.name.startswith((".", "tmp-")))
    if folders := [child for child in children if child.is_dir() and weight_file(child)]:
        return folders
    if (path / "config.json").is_file() and weight_file(path):
        return [path]
    files = (child for child in children if child.is_file() and child.name not in _NOT_WEIGHTS)
    return [file for file in files if file.suffix in SUFFIXES]


def _stamp(path: Path) -> str:
    stats = [file.stat() for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    size = sum(stat.st_size for stat in stats)
    return f"{path.absolute()} {size} {max((stat.st_mtime_ns for stat in stats), default=0)}"
