"""Tests whether data is evenly mixed: along a stream, and between batches.

Both look at a few plain statistics of each tensor, and use the Kruskal–Wallis test on them, so that
no distribution is assumed.
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import tensors

FALSE_ALARMS = 1e-3  # the chance that evenly mixed data fails a test
STRETCHES, DRIFT_PIECES = 4, 64  # With far fewer pieces, no drift would be significant.
TOGETHER = 4  # A ratio of variances that 16 draws of 16 rows reach by chance once in a million.
SLICES, KIND_ROWS = 4, 8


def drifts(batches: Sequence[Batch]) -> bool:
    """Whether these batches, in the order of their stream, differ from one stretch to another."""
    each = math.ceil(DRIFT_PIECES / len(batches))
    batches = [piece for batch in batches for piece in batch.cut(min(each, batch.size))]
    columns = zip(*(_numeric(batch) for batch in batches), strict=False)
    parts = [torch.stack([row_statistics(t[None].movedim(-1, 1))[0] for t in c]) for c in columns]
    if not parts or len(batches) < 2 * STRETCHES:
        return False
    return bool(_differ(np.array_split(torch.cat(parts, dim=1).numpy(), STRETCHES)).any())


def design_effect(batches: Sequence[Batch]) -> float:
    """The variance of a mean over whole batches, relative to that over as many single examples.

    It is 1 unless the examples of a batch are shown to be alike, and at most the batch size.
    """
    size = max(batch.size for batch in batches)
    full = [batch for batch in batches if batch.size == size and batch.divisible][:256]
    if size < 2 or len(full) < 2 or not _numeric(full[0]):
        return 1.0
    columns = zip(*(_numeric(batch) for batch in full), strict=False)
    table = torch.cat([torch.stack([row_statistics(t) for t in c]) for c in columns], dim=2).numpy()
    table = table[:, :, _differ(list(table))]
    effects = size * table.mean(1).var(0, ddof=1) / table.var((0, 1))
    return float(np.clip(effects.max(initial=1), 1, size))


def vary_together(table: Tensor) -> bool:
    """Whether a draw moves all rows alike in some column of (draws, rows, columns)."""
    moves = table - table.mean(0)
    rounding = 1e-10 * table.square().mean((0, 1))
    between, within = table.shape[1] * moves.mean(1).var(0), moves.var(1).mean(0)
    return bool((between > TOGETHER * within + rounding).any())


def reads_vary_together(reads: Sequence[Batch]) -> bool:
    """For the same examples under several draws, which may even decide the shapes."""
    for column in zip(*map(_numeric, reads), strict=False):
        if len({tensor.shape for tensor in column}) > 1:
            return True
        if len(column[0]) > 1 and vary_together(torch.stack([*map(row_statistics, column)])):
            return True
    return False


def by_kind(batches: Sequence[Batch]) -> Tensor:
    """Their order by the statistic that tells them apart best, as a few rows of each show it."""
    firsts = ([row_statistics(t[:KIND_ROWS]) for t in _numeric(b)] for b in batches)
    means, spreads = [], []
    for column in zip(*firsts, strict=False):
        means.append(torch.stack([rows.mean(0) for rows in column]))
        spreads.append(torch.cat(column).var(0))
    if not means:
        return torch.arange(len(batches), device="cpu")
    table = torch.cat(means, dim=1)
    shares = (table.var(0, correction=0) / torch.cat(spreads)).nan_to_num(0, 0)
    return table[:, shares.argmax()].argsort(stable=True)


def power_sums(batches: Sequence[Batch]) -> Tensor:
    """For each tensor, sums of its values that are the same in any order."""

    def sums(tensor: Tensor) -> Tensor:
        values = tensor.detach().cpu().double().nan_to_num(0, 0, 0)
        return torch.stack([values.clamp(min=0).sum(), values.square().sum()])

    return torch.stack([torch.cat([*map(sums, _numeric(batch))]) for batch in batches]).sum(0)


def _numeric(batch: Batch) -> list[Tensor]:
    dense = (t for t in tensors(batch.data) if t.layout == torch.strided and not t.is_complex())
    return [t if t.dim() else t[None] for t in dense]


def row_statistics(tensor: Tensor) -> Tensor:
    """For each row, the mean and the mean square of the whole and of a few slices, and its size."""
    rows = tensor.detach().reshape(len(tensor), -1).cpu().float()
    parts = [rows, *rows.tensor_split(SLICES, dim=1)]
    moments = [part.pow(power).mean(1) for part in parts for power in (1, 2)]
    size = torch.full_like(moments[0], rows.shape[1])
    return torch.stack([*moments, size], 1).nan_to_num(0, 0, 0)


def _differ(samples: list[np.ndarray]) -> np.ndarray:
    """For each column, whether its distribution differs between the samples."""
    from scipy.stats import kruskal

    varies = np.ptp(np.concatenate(samples), axis=0) > 0
    found = np.zeros_like(varies)
    if varies.any():
        with warnings.catch_warnings(action="ignore"):
            chances = kruskal(*(sample[:, varies] for sample in samples)).pvalue
        found[varies] = chances < FALSE_ALARMS / varies.sum()
    return found
