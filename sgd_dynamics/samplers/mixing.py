"""Orders that mix less than a uniform shuffle, as large runs' do, and one that mixes better."""

import zlib
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.samplers.base import EpochSampler
from sgd_dynamics.seeds import numpy_generator


class Mixing(EpochSampler):
    """A new order in every epoch, by a rule with `options`. Its `name` spells them out."""

    uniform = False
    options: dict[str, Any]

    def order(self, epoch: int) -> Tensor:
        rng = numpy_generator(self.seed, whole_number("epoch", epoch, minimum=0))
        return self._padded(torch.from_numpy(self._mix(rng)))

    def _mix(self, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def _describe(self, suffix: str, **options: Any) -> None:
        self.options = options
        vars(self)["name"] = f"{type(self).name}-{suffix}"

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"{type(self).__name__}({self.n}{options}, seed={self.seed})"


class ShuffleBuffer(Mixing):
    """The stored order, read through a buffer that hands out its examples at random.

    The buffer fills, and then each example that leaves is replaced by the next one, so none comes
    more than `buffer` − 1 places early. With `shard`, runs of that many stored examples are first
    put in random order.

    `like` copies a library's variant. "datasets" hands out a random half of the full buffer and
    refills it. "webdataset" starts to hand out at 100 examples and grows to `buffer` meanwhile.
    """

    def __init__(
        self,
        dataset_or_length: Sized | int,
        buffer: int = 1000,
        shard: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        like: str | None = None,
    ) -> None:
        super().__init__(dataset_or_length, seed, rank, world_size)
        self.buffer = whole_number("buffer", buffer, minimum=1)
        self.shard_size = None if shard is None else whole_number("shard", shard, minimum=1)
        if like not in BUFFERS:
            raise ValueError(f'like must be None, "datasets" or "webdataset", not {like!r}')
        self.like = like
        suffix = f"{buffer}{f'-shard-{shard}' if shard else ''}{f'-like-{like}' if like else ''}"
        self._describe(suffix, buffer=self.buffer, shard=self.shard_size, like=like)

    def _mix(self, rng: np.random.Generator) -> np.ndarray:
        stream, _ = _shuffled_shards(rng, self.n, self.shard_size or self.n)
        return stream[BUFFERS[self.like](rng, self.n, self.buffer)]


class BlockShuffle(Mixing):
    """Shards of `shard` stored examples in random order, shuffled within each `block` of shards."""

    def __init__(
        self,
        dataset_or_length: Sized | int,
        shard: int = 500,
        block: int = 4,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(dataset_or_length, seed, rank, world_size)
        self.shard_size = whole_number("shard", shard, minimum=1)
        self.block = whole_number("block", block, minimum=1)
        self._describe(f"{block}-shard-{shard}", shard=self.shard_size, block=self.block)

    def _mix(self, rng: np.random.Generator) -> np.ndarray:
        stream, sizes = _shuffled_shards(rng, self.n, self.shard_size)
        for block in np.split(stream, sizes.cumsum()[self.block - 1 :: self.block]):
            rng.shuffle(block)
        return stream


class Stratified(Mixing):
    """A shuffle in which every stretch holds the classes in proportion. One label an example.

    The epoch is cut into as many equal parts as a class has examples, and one of them goes to a
    random moment in each part. So a class is never two examples off its share of any time span.
    """

    def __init__(
        self,
        labels: ArrayLike | Tensor,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._classes = _classes(labels)
        super().__init__(len(self._classes), seed, rank, world_size)
        self.options = {"labels": self._classes}
        self._checksum = zlib.crc32(self._classes.tobytes())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<{self.n} labels>, seed={self.seed})"

    def _mix(self, rng: np.random.Generator) -> np.ndarray:
        shuffled = rng.permutation(self.n)
        by_class = shuffled[self._classes[shuffled].argsort(kind="stable")]
        counts = np.bincount(self._classes)
        part = np.arange(self.n) - (counts.cumsum() - counts).repeat(counts)
        return by_class[((part + rng.random(self.n)) / counts.repeat(counts)).argsort()]

    def _identity(self) -> dict[str, Any]:
        return {**super()._identity(), "labels_checksum": self._checksum}


def _classes(labels: ArrayLike | Tensor) -> np.ndarray:
    """Each label's number among the distinct labels."""
    found = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if found.ndim != 1 or (found.dtype.kind == "f" and (found != found.round()).any()):
        raise ValueError(
            "Stratified needs one class for each example, as whole numbers or names, such as "
            f"dataset.targets; got {found.dtype} of shape {found.shape}. Bin continuous targets."
        )
    return np.unique(found, return_inverse=True)[1].astype(np.int64)


def _shuffled_shards(rng: np.random.Generator, n: int, shard: int) -> tuple[np.ndarray, np.ndarray]:
    """All indices with their shards in random order, and the shards' sizes in that order."""
    starts = rng.permutation(np.arange(0, n, shard))
    sizes = np.minimum(shard, n - starts)
    return np.arange(n) + (starts - (sizes.cumsum() - sizes)).repeat(sizes), sizes


def _one_at_a_time(rng: np.random.Generator, n: int, buffer: int) -> np.ndarray:
    # Each visit to a slot hands out what the visit before it left there.
    size = min(buffer, n)
    slots = np.concatenate([np.arange(size), rng.integers(size, size=n - size)])
    visits = np.concatenate([slots, rng.permutation(size)]).argsort(kind="stable")
    before = np.empty(n + size, dtype=np.int64)
    before[visits[1:]] = visits[:-1]
    return before[size:]


def _half_at_a_time(rng: np.random.Generator, n: int, buffer: int) -> np.ndarray:
    order, start = np.arange(n), 0
    while start + buffer <= n:
        rng.shuffle(order[start : start + buffer])
        start += buffer - buffer // 2
    rng.shuffle(order[start:])
    return order


def _growing(rng: np.random.Generator, n: int, buffer: int) -> np.ndarray:
    # The buffer is order[out:read], and takes two examples for each that leaves until it is full.
    order, read = list(range(n)), 0
    for out, chance in enumerate(rng.random(n).tolist()):
        while read < n:
            read = min(n, read + (2 if read + 1 - out < buffer else 1))
            if read - out >= min(100, buffer):
                break
        pick = out + int(chance * (read - out))
        order[out], order[pick] = order[pick], order[out]
    return np.array(order)


BUFFERS: dict[str | None, Callable[[np.random.Generator, int, int], np.ndarray]] = {
    None: _one_at_a_time,
    "datasets": _half_at_a_time,
    "webdataset": _growing,
}
