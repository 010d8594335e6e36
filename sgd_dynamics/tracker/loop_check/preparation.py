"""Finds a change of scale or a shift between our inputs and the loop's, however mild.

Augmentation may scale a batch too, but not twice by the same numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sgd_dynamics.tracker.loop_check.index import row_keys

MILDEST = 0.02  # A change that is smaller than this share of the inputs' spread does no harm.
MOST_ROWS, MOST_VALUES = 64, 2**24
WIDE = 32  # No other change shifts a row of so many values evenly by chance.


def find(
    theirs: Tensor, ours: Sequence[Tensor], variables: Sequence[Any], n: int
) -> list[float] | None:
    """Some of the factors and shifts that make rows of `theirs` from ours, which are of n."""
    alike = [t for t in ours if t.shape[1:] == theirs.shape[1:] and t.dtype == theirs.dtype]
    dense = theirs.layout == torch.strided and all(t.layout == torch.strided for t in alike)
    if not (alike and dense and theirs.is_floating_point() and theirs.dim() > 1):
        return None
    known = torch.cat(alike[: max(1, MOST_VALUES // alike[0].numel())])
    keys = set(row_keys(known))
    if not keys.isdisjoint(row_keys(theirs)):
        return None
    for raw in variables:
        like = isinstance(raw, Tensor) and raw.shape == theirs.shape and raw.dtype == theirs.dtype
        if like and not keys.isdisjoint(row_keys(raw)):  # Each feature may have its own scale.
            before, after = (t.cpu().flatten(1).T.double() for t in (raw, theirs))
            if found := _affine(before, after, summed=True):
                return found
    return _by_likeness(known, theirs[:MOST_ROWS], min(1, len(known) / n))


def same(first: Sequence[float], second: Sequence[float]) -> bool:
    a, b = (torch.tensor(values, device="cpu") for values in (first, second))
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3 * float(a.abs().max()))


def _by_likeness(known: Tensor, theirs: Tensor, share: float) -> list[float] | None:
    """A row keeps its pattern within each channel, which finds it among our `share` of the data.

    The rows that are found must agree on one map, and of narrow ones most must be found.
    """
    channels = known.shape[1] if known.dim() > 3 else 1
    known, theirs = (t.reshape(len(t), channels, -1).float() for t in (known, theirs))
    ours, seen = (F.normalize(t - t.mean(2, True), dim=2).flatten(1) for t in (known, theirs))
    places = (seen @ ours.T).argmax(1)
    pairs = zip(known[places], theirs, strict=True)
    maps = [found for raw, row in pairs if (found := _affine(raw.double(), row.double()))]
    agreeing = max(([m for m in maps if same(m, one)] for one in maps), key=len, default=[])
    needed = 1 if theirs[0].numel() >= WIDE else max(2, 0.6 * share * len(theirs))
    return agreeing[0] if len(agreeing) >= max(needed, 0.75 * len(maps)) else None


def _affine(raw: Tensor, changed: Tensor, summed: bool = False) -> list[float] | None:
    """a and b with changed = a·raw + b along each row. If `summed`, their medians."""
    x, y = raw - raw.mean(1, True), changed - changed.mean(1, True)
    varied = x.abs().amax(1) > 0
    if raw.shape[1] < 4 or not varied.any() or (changed - raw).norm() < MILDEST * x.norm():
        return None
    slope = (x * y).sum(1) / x.square().sum(1).clamp(min=1e-300)
    if (y - slope[:, None] * x).norm() > 1e-4 * y.norm():
        return None
    pairs = torch.stack([slope, changed.mean(1) - slope * raw.mean(1)], dim=1)
    if summed:  # Which features vary differs between batches, but their usual map does not.
        return pairs[varied].median(0).values.tolist()
    return pairs.flatten().tolist()
