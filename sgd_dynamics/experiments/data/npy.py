"""The arrays in an .npz file, read row by row, so that a part of a huge file fits in memory."""

import math
from contextlib import ExitStack
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from sgd_dynamics.experiments.data.split import ArraySplit, Shape, check_memory

_MOST_COLOUR_CHANNELS = 4


class Array:
    """One member of the archive, of which only the header has been read."""

    def __init__(self, archive: ZipFile, name: str, members: ExitStack) -> None:
        self.name = f"{name.removesuffix('.npy')!r} in {archive.filename}"
        self._file = members.enter_context(archive.open(name))
        try:
            old_format = npy.read_magic(self._file) == (1, 0)
            read_header = npy.read_array_header_1_0 if old_format else npy.read_array_header_2_0
            self.shape, self._by_column, self.dtype = read_header(self._file)
        except ValueError as error:
            raise ValueError(f"{self.name} is damaged ({error}). Save it again.") from error
        self._start = self._file.tell()
        self._loaded: np.ndarray | None = None
        if self.dtype.hasobject:
            raise ValueError(
                f"{self.name} holds Python objects, which are unsafe to load. Save labels with "
                ".astype(str), and inputs as one array of numbers."
            )
        if not self.shape or 0 in self.shape:
            raise ValueError(f"{self.name} has shape {self.shape}: it needs one row an example.")

    def whole(self) -> np.ndarray:
        if self._loaded is None:
            check_memory(
                math.prod(self.shape) * self.dtype.itemsize,
                self.name,
                "Save it with numpy.ascontiguousarray so that --train-size can read a part, or "
                "attach sgd_dynamics.track to your own loop.",
            )
            self._file.seek(0)
            self._loaded = npy.read_array(self._file, allow_pickle=False)
        return self._loaded

    def rows(self, indices: np.ndarray) -> np.ndarray:
        if self._by_column:
            return self.whole()[indices]
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = bytearray()
        for index in indices.tolist():
            self._file.seek(self._start + index * size)
            content += self._file.read(size)
        if len(content) != size * len(indices):
            raise EOFError(f"{self.name} ends early")
        return np.frombuffer(content, self.dtype).reshape(len(indices), *self.shape[1:])


def as_split(inputs: Array, labels: Array, channels: str) -> ArraySplit:
    if inputs.shape[0] != labels.shape[0]:
        raise ValueError(
            f"{inputs.name} has {inputs.shape[0]} rows, but there are {labels.shape[0]} labels. "
            "The first axis of both must count the examples."
        )
    if inputs.dtype.kind not in "buif" or len(inputs.shape) > 4:
        raise ValueError(
            f"{inputs.name} is {inputs.dtype} of shape {inputs.shape}. Inputs must be real "
            "numbers: feature vectors (n, d), grey images (n, h, w) or images with channels."
        )
    shape = inputs.shape[1:] or (1,)
    move = len(shape) == 3 and _channels_last(shape, channels, inputs.name)
    if move:
        shape = (shape[2], *shape[:2])
    elif len(shape) == 2:
        shape = (1, *shape)

    def rows(indices: np.ndarray) -> np.ndarray:
        stored = inputs.rows(indices)
        return np.moveaxis(stored, -1, 1) if move else stored.reshape(-1, *shape)

    return ArraySplit(_class_labels(labels), shape, rows)


def _channels_last(shape: Shape, channels: str, name: str) -> bool:
    if channels != "auto":
        return channels == "last"
    first, middle, last = shape
    if (first <= _MOST_COLOUR_CHANNELS) != (last <= _MOST_COLOUR_CHANNELS):
        return last <= _MOST_COLOUR_CHANNELS
    if (first == middle) != (middle == last):
        return first == middle
    raise ValueError(
        f"Examples of {name} have shape {shape}, which does not show where the channels are. "
        "Pass --channels first or --channels last."
    )


def _class_labels(array: Array) -> np.ndarray:
    """Labels as (n,) whole numbers or strings, from those, a column of them or one-hot rows."""
    labels = array.whole().reshape(array.shape[0], -1)
    if labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise ValueError(
                f"{array.name} has shape {array.shape} and is not one-hot. Give one class label "
                "an example."
            )
        return labels.argmax(1)
    if labels.dtype.kind not in "biufSU":
        raise ValueError(f"{array.name} is {labels.dtype}. Classes are whole numbers or strings.")
    labels = labels[:, 0]
    if labels.dtype.kind == "S":
        return np.char.decode(labels, "utf-8")
    if labels.dtype.kind == "f":
        bad = np.flatnonzero(~np.isfinite(labels) | (labels != labels.round()))
        if len(bad):
            raise ValueError(
                f"{array.name} has the label {labels[bad[0]]} in row {bad[0]}, but classes are "
                "whole numbers or strings. For regression, attach sgd_dynamics.track to your loop."
            )
        if np.abs(labels).max() >= 2.0**63:
            raise ValueError(f"{array.name} has labels too large to be classes. Number them anew.")
        return labels.astype(np.int64)
    return labels
