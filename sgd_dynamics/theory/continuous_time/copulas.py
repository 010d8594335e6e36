"""How two epochs of a scheme are related: the share of examples that their beginnings share."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import torch
from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.samplers import EpochSampler
from sgd_dynamics.theory.schemes import uniform_scheme

# A scheme without a closed form is run this many times, by default on this many examples.
_RUNS, _EXAMPLES = 256, 1000


def broadcast(s: Tensor | float, t: Tensor | float) -> tuple[Tensor, Tensor]:
    """Two times as float64 tensors of one shape."""
    return torch.broadcast_tensors(*(torch.as_tensor(x, dtype=torch.float64) for x in (s, t)))


def copula(
    scheme: type[EpochSampler],
    i: int,
    j: int,
    s: Tensor | float,
    t: Tensor | float,
    *,
    examples: int | None = None,
    seed: int = 0,
) -> Tensor:
    """Cⁱʲ(s, t) in float64, for s and t in [0, 1], broadcast.

    A scheme that overrides `order` gets the mean `overlap` of 256 runs on `examples` examples
    (1,000 by default). That is exact where its two orders determine each other. Where they are
    independent, its standard error is at most 1/(64·√examples).
    """
    uniform_scheme(scheme, "A copula")
    whole_number("An epoch", min(i, j), minimum=0)
    s, t = broadcast(s, t)
    if not ((s >= 0) & (s <= 1) & (t >= 0) & (t <= 1)).all():
        raise ValueError("A copula takes shares of an epoch: s and t must lie in [0, 1]")
    if i == j:
        return torch.minimum(s, t)
    if not scheme.is_described():
        n = examples or _EXAMPLES
        first, second = (_runs(scheme, n, epoch, seed) for epoch in (i, j))  # type: ignore[arg-type]
        return overlap(first, second, s, t)
    (draw_i, backwards_i), (draw_j, backwards_j) = scheme.source(i), scheme.source(j)
    if draw_i != draw_j:
        return s * t
    return torch.minimum(s, t) if backwards_i == backwards_j else (s + t - 1).clamp(min=0)


@lru_cache(maxsize=16)  # A covariance matrix asks for every pair of its epochs.
def _runs(scheme: type[EpochSampler], n: int, epoch: int, seed: int) -> Tensor:
    return next(islice(permutations(scheme, n, epoch + 1, _RUNS, seed), epoch, None))


def overlap(first: Tensor, second: Tensor, s: Tensor, t: Tensor) -> Tensor:
    """The share of examples in both the first s of one order and the first t of another.

    `first` and `second` are (runs, n) permutations, and the result is the mean over runs, in the
    shape that s and t share. An example that s or t cuts through counts in proportion.
    """
    n = first.shape[1]
    places = second.argsort(1).gather(1, first)
    (s_cuts, s_index), (t_cuts, t_index) = (_cuts(x * n) for x in (s, t))
    rows = torch.bucketize(torch.arange(n), s_cuts, right=True).expand_as(places)
    columns = torch.bucketize(places, t_cuts, right=True)
    counts = torch.zeros(len(s_cuts) + 1, len(t_cuts) + 1, dtype=torch.float64)
    counts.index_put_((rows, columns), counts.new_ones(()), accumulate=True)
    below = counts.cumsum(0).cumsum(1) / first.numel()
    by_t = [
        torch.lerp(below[row, t_index[0]], below[row, t_index[1]], (t * n).frac())
        for row in s_index
    ]
    return torch.lerp(by_t[0], by_t[1], (s * n).frac())


def _cuts(places: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted whole numbers next to `places`, and where each place's floor and ceiling are."""
    return torch.stack([places.floor(), places.ceil()]).long().unique(return_inverse=True)


def permutations(
    scheme: type[EpochSampler], n: int, epochs: int, runs: int, seed: int
) -> Iterator[Tensor]:
    """The scheme's ensemble, (runs, n) an epoch, refused unless it visits each example once."""
    for orders in scheme.ensemble(n, epochs, runs, torch.Generator().manual_seed(seed)):
        if not (orders.sort().values == torch.arange(n)).all():
            raise ValueError(
                f"{scheme.__name__} has no epoched Brownian motion: each of its epochs must be a "
                f"permutation of 0, ..., {n - 1}"
            )
        yield orders


def given_scheme(table: Tensor) -> type[EpochSampler]:
    """The scheme that runs through the rows of `table` (epochs, n), again and again."""
    if table.ndim != 2 or table.numel() == 0 or table.is_floating_point():
        raise ValueError(
            f"Orders must be integers of shape (epochs, n), not {table.dtype} {tuple(table.shape)}"
        )
    rows = table.to("cpu", torch.int64, copy=True)

    class GivenOrders(EpochSampler):
        def order(self, epoch: int) -> Tensor:
            return rows[epoch % len(rows)]

    return GivenOrders
