"""Which folders of an image data set are its splits, and which are its classes."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

log = logging.getLogger(__name__)

# The files of each class.
Listing = dict[str, list[str]]

_TRAINING = ("train", "training")
# The first that a data set has becomes the test set.
_HELD_OUT = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev")
_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"}
_SUFFIXES |= {".tif", ".tiff", ".webp"}
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


@dataclass(frozen=True)
class Folder:
    """The visible files in a folder, and its subfolders. One with no image in it is `empty`."""

    path: Path
    images: list[str]
    other_files: list[str]
    folders: list["Folder"]
    empty: list["Folder"]

    @cached_property
    def all_images(self) -> list[str]:
        return self.images + [file for inner in self.folders for file in inner.all_images]

    @property
    def all_other_files(self) -> list[str]:
        inner = self.folders + self.empty
        return self.other_files + [file for folder in inner for file in folder.all_other_files]

    @property
    def names(self) -> set[str]:
        return {folder.path.name for folder in self.folders}

    def unwrapped(self, classes: Iterable[str] = ()) -> "Folder":
        """Past any folder that only wraps the rest, as an unpacked archive's does."""
        (inner, *others) = self.folders or [self]
        if others or not inner.folders or inner.path.name in classes:
            return self
        return inner.unwrapped(classes)


def find_splits(root: Path, test_root: Path | None, layout: str) -> tuple[Listing, Listing | None]:
    """The training and the test images. A message names every file that is in neither."""
    whole = _scan(root, apart=test_root and test_root.resolve())
    train, test = (_by_class(whole), None) if layout == "classes" else _infer(whole.unwrapped())
    scanned = [whole]
    if test_root is not None:
        scanned.append(_scan(test_root))
        test = _labelled(scanned[-1], train)
        if test is None:
            raise _no_classes(scanned[-1])
    used = {file for split in (train, test or {}) for files in split.values() for file in files}
    for folder in scanned:
        _name_unused(folder, used)
        if others := folder.all_other_files:
            log.warning("Skipped %d files that are not images, such as %s.", len(others), others[0])
    return train, test


def _infer(root: Folder) -> tuple[Listing, Listing | None]:
    """The layouts SPLIT/CLASS, CLASS/SPLIT and CLASS. Any doubt between them is an error."""
    held_out = _named(root, _HELD_OUT)
    # "train" is also a class of many data sets, and then it holds images, not folders.
    trains = [folder for folder in _named(root, _TRAINING) if folder.folders]
    if trains:
        first = trains[0]
        if len(trains) > 1 and first.path.name.lower() not in _TRAINING:
            raise _ambiguous(root, f"{first.path.name} and {trains[1].path.name} both look like it")
        train = _by_class(first.unwrapped())
        held_out = [folder for folder in held_out if folder is not first]
        beside = [folder for folder in root.folders if folder is not first]
        if beside and not held_out and not any(train.keys() & other.names for other in beside):
            cause = f"{first.path.name} may be it, or a class like {beside[0].path.name}"
            raise _ambiguous(root, cause)
        return train, next(filter(None, (_labelled(folder, train) for folder in held_out)), None)

    if root.folders and all(_named(folder, _TRAINING) for folder in root.folders):
        return _inner_split(root, _TRAINING), _inner_split(root, _HELD_OUT) or None
    if (flat := _named(root, _TRAINING)) and len({*map(id, flat + held_out)}) == len(root.folders):
        raise _no_classes(flat[0])
    _refuse_hidden_splits(root)
    for folder in held_out:
        if flat and flat[0] is not folder:
            cause = f"{flat[0].path.name} and {folder.path.name} may be splits, or classes"
            raise _ambiguous(root, cause)
        if folder.path.name.lower() in _HELD_OUT:
            log.warning("%s has no class folders, so it is taken as a class.", folder.path)
    return _by_class(root), None


def _refuse_hidden_splits(root: Folder) -> None:
    """Splits, whatever they are called, show by holding folders with the same names."""
    nested = [folder.unwrapped() for folder in root.folders if folder.folders]
    for folder in nested:
        if len(shared := folder.names & root.names) > 1:
            raise _ambiguous(root, f"{min(shared)} is both in it and in {folder.path.name}")
    if any(len(folder.names) > 1 for folder in nested):
        for one, other in combinations(nested, 2):
            if (shared := one.names & other.names) and len(one.names | other.names) > 1:
                names = " and ".join(str(f.path.relative_to(root.path)) for f in (one, other))
                raise _ambiguous(root, f"{names} both hold {min(shared)}, so they may be splits")


def _inner_split(root: Folder, words: tuple[str, ...]) -> Listing:
    found = {folder.path.name: _named(folder, words) for folder in root.folders}
    return {name: folders[0].all_images for name, folders in found.items() if folders}


def _named(root: Folder, words: tuple[str, ...]) -> list[Folder]:
    """The subfolders with one of `words` in their name, as in seg_train or TestSet, best first."""
    ranked = []
    for folder in root.folders:
        parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.path.name)
        stems = {re.sub(r"(data)?(set|images|imgs)?$", "", part.lower()) for part in parts}
        if places := [place for place, word in enumerate(words) if word in stems]:
            ranked.append(((folder.path.name.lower() not in words, places[0]), folder))
    return [folder for _, folder in sorted(ranked, key=lambda entry: entry[0])]


def _by_class(folder: Folder) -> Listing:
    if not folder.folders:
        raise _no_classes(folder)
    for empty in folder.empty:
        log.warning("%s holds no images, so it is not a class.", empty.path)
    return {inner.path.name: inner.all_images for inner in folder.folders}


def _labelled(folder: Folder, train: Listing) -> Listing | None:
    """The classes of a held-out folder, or None if its images have no labels."""
    if tables := [file for file in folder.other_files if file.endswith("_annotations.txt")]:
        return _annotated(folder, Path(tables[0]))
    folder = folder.unwrapped(train)
    unlabelled = len(folder.names) < 2 and not folder.names & train.keys()
    return None if unlabelled else _by_class(folder)


def _annotated(folder: Folder, table: Path) -> Listing:
    """Tiny ImageNet's table: each line starts with a file's name and its class."""
    files = {os.path.basename(file): file for file in folder.all_images}
    listing: Listing = {}
    for number, line in enumerate(table.read_text("utf-8-sig").splitlines(), start=1):
        if not (cells := line.split()):
            continue
        if len(cells) < 2 or cells[0] not in files:
            raise ValueError(
                f"Line {number} of {table} does not start with the name of an image in "
                f"{folder.path} and its class. Correct the line, or restore the image."
            )
        listing.setdefault(cells[1], []).append(files[cells[0]])
    folder.other_files.remove(str(table))
    return listing


def _name_unused(root: Folder, used: set[str]) -> None:
    """Name up to a few of the largest folders that are left out."""
    places: list[tuple[Path, int]] = []
    pending = [root]
    for folder in pending:
        if used.isdisjoint(folder.all_images):
            places.append((folder.path, len(folder.all_images)))
            continue
        if loose := set(folder.images) - used:
            places.append((Path(min(loose)), len(loose)))
        pending += folder.folders
    if places:
        log.warning(
            "Left out %d images that are in no class of the training or the test set: %s%s.",
            sum(count for _, count in places),
            ", ".join(str(path) for path, _ in places[:5]),
            " and more" if len(places) > 5 else "",
        )


def _scan(path: Path, apart: Path | None = None, above: tuple[Path, ...] = ()) -> Folder:
    real = path.resolve()
    if real in above:
        raise ValueError(f"{path} is a link to a folder that holds it. Remove the link.")
    with os.scandir(path) as listed:
        entries = [e for e in listed if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]
    files = sorted(entry.path for entry in entries if not entry.is_dir())
    paths = sorted(Path(entry) for entry in entries if entry.is_dir())
    inner = [_scan(p, apart, (*above, real)) for p in paths if p.resolve() != apart]
    return Folder(
        path,
        images=[file for file in files if _is_image(file)],
        other_files=[file for file in files if not _is_image(file)],
        folders=[folder for folder in inner if folder.all_images],
        empty=[folder for folder in inner if not folder.all_images],
    )


def _is_image(file: str) -> bool:
    return os.path.splitext(file)[1].lower() in _SUFFIXES


def _no_classes(folder: Folder) -> ValueError:
    others = folder.all_other_files
    found = f", only other files such as {others[0]}" if others and not folder.all_images else ""
    return ValueError(
        f"Found no class folders with images in {folder.path}{found}. Lay them out as "
        f"{folder.path / 'CLASS' / '1.png'}."
    )


def _ambiguous(root: Folder, cause: str) -> ValueError:
    return ValueError(
        f"Cannot tell the training set in {root.path}: {cause}. Name the folders with --data and "
        f"--test-data, or pass --layout classes if each folder in {root.path} is one class."
    )
