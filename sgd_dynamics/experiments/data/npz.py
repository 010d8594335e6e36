"""A user's .npz file: which of its arrays are the inputs and labels of each split."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from sgd_dynamics.experiments.data.npy import Array, as_split
from sgd_dynamics.experiments.data.split import ArraySplit, Shape, Split

log = logging.getLogger(__name__)

_INPUT_NAMES = ("x", "images", "inputs", "data", "features", "image", "imgs", "input")
_LABEL_NAMES = ("y", "labels", "targets", "target", "label")
_TRAINING = ("train", "training", "")
_HELD_OUT = ("test", "testing", "val", "valid", "validation", "eval", "dev")


@contextmanager
def open_npz(
    path: Path, test_path: Path | None, channels: str
) -> Iterator[tuple[Split, Split | None]]:
    """The training set in `path` and the test set, if any, readable while the context lasts."""
    with ExitStack() as stack:
        archives = [stack.enter_context(_open(file)) for file in (path, test_path) if file]
        train = archives[0].split(_TRAINING, channels, needed=True)
        if test_path is None:
            test = archives[0].split(_HELD_OUT, channels)
        else:
            test = archives[1].split((*_HELD_OUT, ""), channels, needed=True)
        assert train is not None
        if test is not None and test.stored_shape != train.stored_shape:
            raise ValueError(
                f"In {path}, training examples have shape {train.stored_shape} but test "
                f"examples {test.stored_shape}. Save both in one shape."
            )
        for archive in archives:
            if archive.unused:
                log.warning("Not used from %s: %s.", archive.path, ", ".join(archive.unused))
        yield train, test


@contextmanager
def _open(path: Path) -> Iterator["_Archive"]:
    try:
        with ZipFile(path) as archive, ExitStack() as members:
            yield _Archive(path, archive, members)
    except (BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{path} is not a whole .npz file ({error}). Write it with numpy.savez(x=..., y=...)."
        ) from error


class _Archive:
    """Finds the arrays of each split by name, and remembers which are `unused`."""

    def __init__(self, path: Path, archive: ZipFile, members: ExitStack) -> None:
        self.path, self._archive, self._members = path, archive, members
        self.unused = [name.removesuffix(".npy") for name in archive.namelist()]
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise ValueError(
                f"{path} holds no NumPy arrays. If it is an archive of images, unpack it and name "
                "the folder. Otherwise write it with numpy.savez(x=..., y=...)."
            )
        self._roles = {name: name.lower() for name in names} | self._unnamed_roles(names)

    def split(
        self, parts: tuple[str, ...], channels: str, needed: bool = False
    ) -> ArraySplit | None:
        """The first of `parts` that has inputs and labels. Test inputs may come without labels."""
        for part in parts:
            inputs, labels = self._find(_INPUT_NAMES, part), self._find(_LABEL_NAMES, part)
            if inputs and labels:
                self.unused = [name for name in self.unused if name not in (inputs, labels)]
                return as_split(self._array(inputs), self._array(labels), channels)
            if inputs and needed:
                raise ValueError(
                    f"{self.path} holds {inputs!r} but no labels for it, among "
                    f"{sorted(self._roles)}. Name them {f'y_{part}' if part else 'y'}."
                )
        if needed:
            raise self._misnamed(self._roles, "")
        return None

    def _array(self, name: str) -> Array:
        return Array(self._archive, f"{name}.npy", self._members)

    def _find(self, stems: tuple[str, ...], part: str) -> str | None:
        joints = ("_", "-", " ", "") if part else ("",)
        pairs = [pair for stem in stems for pair in ((stem, part), (part, stem))]
        spellings = {joint.join(pair) for joint in joints for pair in pairs}
        found = [name for name, role in self._roles.items() if role in spellings]
        if len(found) > 1:
            raise self._misnamed(found, f", and could mean either {found[0]} or {found[1]}")
        return found[0] if found else None

    def _unnamed_roles(self, names: list[str]) -> dict[str, str]:
        """Roles for `savez(file, x, y, ...)`, and for the order of `train_test_split`.

        The shapes must fit just one of the two orders.
        """
        unnamed = [f"arr_{index}" for index in range(len(names)) if f"arr_{index}" in names]
        if len(unnamed) < 3:
            return dict(zip(unnamed, ("x", "y"), strict=False))
        if len(unnamed) == 4:
            shapes = [self._array(name).shape for name in unnamed]
            orders = [("x", "y", "x_test", "y_test"), ("x", "x_test", "y", "y_test")]
            fitting = [order for order in orders if _fit(**dict(zip(order, shapes, strict=True)))]
            if len(fitting) == 1:
                roles = dict(zip(unnamed, fitting[0], strict=True))
                log.warning("Read the arrays of %s as %s.", self.path, ", ".join(fitting[0]))
                return roles
        raise self._misnamed(names, ", whose order does not show which is which")

    def _misnamed(self, names: Iterable[str], cause: str) -> ValueError:
        return ValueError(
            f"{self.path} holds the arrays {sorted(names)}{cause}. Name them x and y, or x_train, "
            "y_train, x_test and y_test."
        )


def _fit(x: Shape, y: Shape, x_test: Shape, y_test: Shape) -> bool:
    return (x[0], x_test[0], x[1:], y[1:]) == (y[0], y_test[0], x_test[1:], y_test[1:])
