"""Epoched Brownian motion: the limit of a shuffling scheme's summed gradient noise (Perko).

    Ŵ(t) = √T·Bʲ(t/T − j) + t·V/√T,    j = ⌊t/T⌋

T is the period, V a standard normal vector and Bʲ the Brownian bridge of epoch j. Epochs that use
the same order share a bridge, and one that runs it backwards has −B(1 − s).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.samplers import EpochSampler
from sgd_dynamics.seeds import numpy_generator
from sgd_dynamics.theory.continuous_time.copulas import (
    broadcast,
    copula,
    given_scheme,
    permutations,
)
from sgd_dynamics.theory.continuous_time.paths import require_room
from sgd_dynamics.theory.schemes import uniform_scheme

# Numbers drawn at once. A longer epoch is drawn twice, block by block: once to find its sum.
_BLOCK = 2**22
# The independent random streams of one seed.
_ENDPOINT, _BRIDGES = range(2)


@dataclass(frozen=True)
class EpochedBrownianMotion:
    """The noise process of a sampler class, in `dim` independent coordinates.

    `period` is T, the steps in an epoch times the rate. `WithReplacement` gives ordinary Brownian
    motion. `pinned` sets V = 0, as fits the training loss, whose noise sums to zero over an epoch;
    it does not affect ordinary Brownian motion.

    `resolution` draws each epoch in that many cells, so that all grids that divide it show the
    same paths. A scheme that overrides `order` permutes the cells as it would that many examples.

    Paths are float64, on the CPU, and fixed by the seed and the sizes. More epochs extend them.
    """

    scheme: type[EpochSampler]
    period: float = 1.0
    dim: int = 1
    seed: int = 0
    _: KW_ONLY
    pinned: bool = False
    resolution: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.scheme, type) and issubclass(self.scheme, EpochSampler)):
            raise ValueError(
                f"scheme must be a sampler class such as RandomReshuffle, not {self.scheme!r}. "
                "For a table of orders, use EpochedBrownianMotion.from_permutations."
            )
        uniform_scheme(self.scheme, "Epoched Brownian motion")
        positive("period", self.period)
        whole_number("dim", self.dim, minimum=1)
        whole_number("seed", self.seed, minimum=0)
        if self.resolution is not None:
            whole_number("resolution", self.resolution, minimum=1)

    @classmethod
    def from_permutations(cls, orders: Tensor | Sequence[Sequence[int]], **options: Any) -> Self:
        """The process whose epoch j uses row j of `orders` (epochs, n), and then starts over."""
        table = torch.as_tensor(orders)
        return cls(given_scheme(table), resolution=table.shape[1], **options)

    @property
    def is_ordinary(self) -> bool:
        """Whether this is ordinary Brownian motion, whose epochs are independent."""
        return self.scheme.replacement and self.scheme.is_described()

    # Paths

    def sample(self, epochs: int, steps_per_epoch: int, paths: int = 1) -> Tensor:
        """Ŵ at `times(epochs, steps_per_epoch)`: (paths, epochs·steps_per_epoch + 1, dim)."""
        stream = self.stream(epochs, steps_per_epoch, paths)
        shape = paths, epochs * steps_per_epoch + 1, self.dim
        require_room(math.prod(shape) * torch.float64.itemsize, "Use stream, or take fewer paths.")
        values = torch.zeros(shape, dtype=torch.float64)
        for epoch, piece in enumerate(stream):
            values[:, epoch * steps_per_epoch : (epoch + 1) * steps_per_epoch + 1] = piece
        return values

    def times(self, epochs: int, steps_per_epoch: int) -> Tensor:
        """The grid of `sample`, from 0 to epochs·period."""
        steps = torch.arange(epochs * steps_per_epoch + 1, dtype=torch.float64)
        return steps / steps_per_epoch * self.period

    def stream(self, epochs: int, steps_per_epoch: int, paths: int = 1) -> Iterator[Tensor]:
        """`sample` in constant memory: each epoch with both ends, (paths, steps + 1, dim)."""
        return _accumulated(self._epochs(epochs, steps_per_epoch, paths))

    def increments(self, epochs: int, steps_per_epoch: int, paths: int = 1) -> Iterator[Tensor]:
        """The differences of `sample`, one (paths, dim) tensor a step."""
        all_epochs = self._epochs(epochs, steps_per_epoch, paths)
        return (step for blocks in all_epochs for block in blocks for step in block)

    def bridges(self, epochs: int, steps_per_epoch: int, paths: int = 1) -> Tensor:
        """The standard bridges Bʲ of `sample`: (paths, epochs, steps_per_epoch + 1, dim)."""
        values = self.sample(epochs, steps_per_epoch, paths)
        pieces = values.unfold(1, steps_per_epoch + 1, steps_per_epoch).mT
        share = torch.linspace(0, 1, steps_per_epoch + 1, dtype=torch.float64)[:, None]
        chord = torch.lerp(pieces[:, :, :1], pieces[:, :, -1:], share)
        return (pieces - chord) / math.sqrt(self.period)

    def slope(self, paths: int = 1) -> Tensor:
        """The limit of Ŵ(t)/t, (paths, dim): Ŵ(T)/T, or zero for ordinary Brownian motion."""
        if self.pinned or self.is_ordinary:
            return torch.zeros(paths, self.dim, dtype=torch.float64)
        return self._normal((_ENDPOINT,), (paths, self.dim)) / math.sqrt(self.period)

    # Closed forms

    def copula(self, i: int, j: int, s: Tensor | float, t: Tensor | float) -> Tensor:
        """Cⁱʲ(s, t) = Cov(Bⁱ(s), Bʲ(t)) + st, for s and t in [0, 1], broadcast.

        It is the share of examples in both the first s of epoch i and the first t of epoch j:
        min(s, t) for the same order, st for independent ones, max(s + t − 1, 0) for reversed ones.
        A scheme that overrides `order` has no closed form; see `copulas.copula`.
        """
        return copula(self.scheme, i, j, s, t, examples=self.resolution, seed=self.seed)

    def covariance(self, s: Tensor | float, t: Tensor | float) -> Tensor:
        """Cov(Ŵ(s), Ŵ(t)) in each coordinate, for times s, t ≥ 0, broadcast."""
        s, t = broadcast(s, t)
        if not ((s >= 0) & (t >= 0) & (s + t).isfinite()).all():
            raise ValueError("Times must be finite and not negative")
        if self.is_ordinary:
            return torch.minimum(s, t)
        s, t = s / self.period, t / self.period
        covariance = torch.zeros_like(s) if self.pinned else s * t
        epochs = torch.stack([s, t], dim=-1).floor().long().reshape(-1, 2)
        for i, j in epochs.unique(dim=0).tolist():
            here = (s.floor() == i) & (t.floor() == j)
            a, b = s[here] - i, t[here] - j
            covariance[here] += self.copula(i, j, a, b) - a * b
        return self.period * covariance

    # Increments, as blocks of shape (steps, paths, dim)

    def _epochs(self, epochs: int, steps: int, paths: int) -> Iterator[Iterator[Tensor]]:
        whole_number("epochs", epochs, minimum=1)
        whole_number("steps_per_epoch", steps, minimum=1)
        whole_number("paths", paths, minimum=1)
        cells = self.resolution or steps
        if cells % steps:
            raise ValueError(f"steps_per_epoch={steps} must divide the resolution, {cells}")
        draw = self._described if self.scheme.is_described() else self._permuted
        rise, scale = self.slope(paths) * self.period / steps, math.sqrt(self.period / cells)

        def on_grid(block: Tensor) -> Tensor:
            return block.unflatten(0, (-1, cells // steps)).sum(1).mul_(scale).add_(rise)

        return (map(on_grid, blocks) for blocks in draw(epochs, cells, paths))

    def _described(self, epochs: int, cells: int, paths: int) -> Iterator[Iterator[Tensor]]:
        """Standard normal cells less their epoch's mean, which is what makes a bridge."""
        size = self.resolution or max(1, _BLOCK // (paths * self.dim))
        starts = range(0, cells, size)

        @lru_cache(maxsize=1)
        def normal(draw: int, start: int) -> Tensor:
            shape = (min(size, cells - start), paths, self.dim)
            return self._normal((_BRIDGES, draw, start), shape)

        def blocks(draw: int, backwards: bool) -> Iterator[Tensor]:
            mean = 0 if self.is_ordinary else sum(normal(draw, i).sum(0) for i in starts) / cells
            for start in reversed(starts) if backwards else starts:
                block = normal(draw, start) - mean
                yield block.flip(0) if backwards else block

        return (blocks(*self.scheme.source(epoch)) for epoch in range(epochs))

    def _permuted(self, epochs: int, cells: int, paths: int) -> Iterator[Iterator[Tensor]]:
        """One set of centred normal cells, in the orders that the scheme gives each path."""
        noise = self._normal((_BRIDGES,), (cells, paths, self.dim))
        noise -= noise.mean(0)
        for orders in permutations(self.scheme, cells, epochs, paths, self.seed):
            yield iter([noise[orders.T, torch.arange(paths)]])

    def _normal(self, stream: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(numpy_generator(self.seed, *stream).standard_normal(shape))


def _accumulated(epochs: Iterator[Iterator[Tensor]]) -> Iterator[Tensor]:
    start = None
    for blocks in epochs:
        steps = torch.cat(list(blocks))
        start = torch.zeros_like(steps[:1]) if start is None else start
        values = torch.cat([start, steps]).cumsum_(0)
        start = values[-1:].clone()
        yield values.transpose(0, 1)
