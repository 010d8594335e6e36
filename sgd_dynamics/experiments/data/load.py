"""From a source of data to normalized tensors on the device."""

import logging
import math
import zlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sgd_dynamics.experiments.config import DataConfig
from sgd_dynamics.experiments.data.folders import open_folder
from sgd_dynamics.experiments.data.named import NAMES, open_named
from sgd_dynamics.experiments.data.npz import open_npz
from sgd_dynamics.experiments.data.split import Shape, Split, check_memory

log = logging.getLogger(__name__)

_MOST_NAMES = 30


@dataclass(frozen=True)
class Data:
    """Inputs, float32 (n, channels, height, width) or (n, features), with int64 labels (n,).

    Label i stands for `classes[i]`. `checksum` identifies the training examples as stored, and
    `test_checksum` the test examples. `stored` counts the examples that the source holds.
    """

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor] | None
    classes: list[str]
    checksum: int = 0
    test_checksum: int = 0
    stored: int = 0

    def describe(self) -> str:
        """The sizes and the names of the classes, in two lines."""
        inputs, _ = self.train
        tests = len(self.test[1]) if self.test else 0
        share = f", of {self.stored:,} stored" if self.stored > len(inputs) + tests else ""
        names = [name if name.isprintable() else repr(name) for name in self.classes[:_MOST_NAMES]]
        more = f" and {len(self.classes) - len(names):,} more" * (len(self.classes) > len(names))
        return (
            f"{len(inputs):,} training and {tests:,} test examples of shape "
            f"{'×'.join(map(str, inputs.shape[1:]))}{share}\n"
            f"{len(self.classes):,} classes: {', '.join(names)}{more}"
        )


def load_data(config: DataConfig, device: torch.device | str = "cpu") -> Data:
    """Read only the examples that `config` chooses, and normalize by the training examples."""
    with _open(config) as (train, test):
        train_rows, test_rows = _choose(config, train, test)
        stored = len(train.labels) + (len(test.labels) if test else 0)
        test = test or train
        classes = _classes(train, test, config.data)
        shape = _shape(config, train, train_rows)
        count = len(train_rows) + len(test_rows)
        check_memory(
            4 * count * math.prod(shape),
            f"{count:,} examples of shape {shape}",
            "Lower --train-size or --image-size, or attach sgd_dynamics.track to your own loop, "
            "whose DataLoader can read from disk.",
        )
        x, y = _read(train, train_rows, shape, classes)
        test_x, test_y = _read(test, test_rows, shape, classes)

    if absent := len(classes) - len(y.unique()):
        log.warning("%d of the %d classes have no training example.", absent, len(classes))
    checksum, test_checksum = _checksum(x, y), _checksum(test_x, test_y)
    if config.sort_by_class:
        y, order = y.sort(stable=True)
        x = x[order]
    shift, scale = _normalization(config, x)
    for inputs in (x, test_x):
        inputs.sub_(shift).div_(scale)
    return Data(
        train=(x.to(device), y.to(device)),
        test=(test_x.to(device), test_y.to(device)) if len(test_y) else None,
        classes=[str(label) for label in classes],
        checksum=checksum,
        test_checksum=test_checksum,
        stored=stored,
    )


def _checksum(inputs: Tensor, labels: Tensor) -> int:
    return zlib.crc32(labels.numpy().data, zlib.crc32(inputs.numpy().data))


def _open(config: DataConfig) -> AbstractContextManager[tuple[Split, Split | None]]:
    path = Path(config.data).expanduser()
    test = None if config.test_data is None else Path(config.test_data).expanduser()
    if test is not None:
        alike = (path.is_dir() and test.is_dir()) or (path.is_file() and test.is_file())
        if config.data in NAMES or not alike:
            raise ValueError(
                f"--data {config.data} and --test-data {test} must be two image folders or two "
                f".npz files that exist. Write a folder named like a data set as ./{path.name}."
            )
    if config.data in NAMES:
        if path.is_dir():
            log.warning("Using the data set %s. For the folder, write --data ./%s.", path, path)
        return nullcontext(open_named(config.data, Path(config.data_dir).expanduser()))
    if config.data and path.is_dir():
        return nullcontext(open_folder(path, test, config.layout))
    if path.is_file():
        return open_npz(path, test, config.channels)
    raise ValueError(
        f"Unknown --data {config.data!r}. Choose from: {', '.join(NAMES)}, or give the path of an "
        "image folder or .npz file that exists."
    )


def _choose(config: DataConfig, train: Split, test: Split | None) -> tuple[np.ndarray, np.ndarray]:
    """Sorted rows for training and testing. With no test set, both are rows of `train`."""

    def preference(split: Split) -> np.ndarray:
        n = len(split.labels)
        return np.arange(n) if config.subset == "first" else np.random.default_rng(0).permutation(n)

    stored = len(train.labels)
    held_out = 0
    if test is None:
        held_out = stored // 10 if config.test_size is None else config.test_size
    train_size = config.train_size or max(stored - held_out, 2)
    if train_size > stored:
        raise ValueError(
            f"{config.data} has only {stored:,} training examples, not {train_size:,}. "
            "Lower --train-size."
        )
    order = preference(train)
    candidates = order[train_size:][::-1] if test is None else preference(test)
    if config.test_size is not None and config.test_size > len(candidates):
        raise ValueError(
            f"{config.data} leaves only {len(candidates):,} test examples, not "
            f"{config.test_size:,}. Lower --test-size."
        )
    test_size = train_size if config.test_size is None else config.test_size
    return np.sort(order[:train_size]), np.sort(candidates[:test_size])


def _classes(train: Split, test: Split, source: str) -> np.ndarray:
    classes = np.unique(train.labels)
    if len(classes) < 2:
        raise ValueError(f"{source} has one class only, '{classes[0]}'. It needs at least two.")
    if unknown := set(test.labels.tolist()) - set(classes.tolist()):
        raise ValueError(
            f"The test set of {source} has the class {min(unknown)!r}, which the training set "
            "lacks. Name the classes alike in both."
        )
    return classes


def _shape(config: DataConfig, train: Split, rows: np.ndarray) -> Shape:
    shape = train.shape(rows)
    if config.image_size is None:
        return shape
    if len(shape) != 3:
        raise ValueError(f"{config.data} holds feature vectors, so leave out --image-size.")
    return shape[0], config.image_size, config.image_size


def _read(
    split: Split, rows: np.ndarray, shape: Shape, classes: np.ndarray
) -> tuple[Tensor, Tensor]:
    inputs = split.read(rows, shape)
    lowest, highest = inputs.flatten(1).amin(1), inputs.flatten(1).amax(1)
    broken = rows[~(lowest.isfinite() & highest.isfinite()).numpy()]
    if len(broken):
        raise ValueError(
            f"Row {broken[0]} of the inputs is NaN or infinite in float32 ({len(broken)} such "
            "rows). Fill in or remove them."
        )
    return inputs, torch.from_numpy(np.searchsorted(classes, split.labels[rows]))


def _normalization(config: DataConfig, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and scale of (x − shift)/scale. A constant pixel or channel is only centred."""
    kind = config.normalize
    if kind == "auto":
        kind = "soft-pixel" if config.data == "digits" else "channel"
    if kind == "none":
        shift, scale = torch.zeros(()), torch.ones(())
    elif kind == "unit":
        shift, scale = torch.zeros(()), torch.maximum(inputs.max(), -inputs.min())
    else:
        # A feature of a vector is its own channel.
        axes = (0, *range(2, inputs.ndim)) if kind == "channel" else (0,)
        scale, shift = torch.std_mean(inputs, axes, correction=0, keepdim=True)
    if kind == "soft-pixel":
        scale = scale + 1
    return shift, scale.where(scale > 0, 1)
