"""The variance of the gradient over windows of consecutive steps, in memory of a fixed size."""

import math
from typing import NamedTuple

import numpy as np

from sgd_dynamics.linalg import Estimate

_COARSE_BLOCKS = 8


class Step(NamedTuple):
    """`size` examples whose gradients have this `mean` (D,) and the `scatter` Σ‖g_z − mean‖²."""

    size: int
    mean: np.ndarray
    scatter: float


class Windows:
    """Sums over windows of `width` steps, kept for at most `capacity` blocks of whole windows.

    The mean gradient g is known only at the end, so a block keeps what is needed to centre it then.
    When the blocks run out, neighbours are joined.
    """

    def __init__(self, width: int, dim: int, capacity: int) -> None:
        self.width, self.count, self._per_block = width, 0, 1
        # A row: examples, Σ_z ‖g_z‖², Σ_windows m‖ḡ‖², and then Σ_z g_z.
        self._blocks, self._open = np.zeros((capacity, 3 + dim)), np.zeros(3 + dim)
        self._steps = 0

    def add(self, row: np.ndarray) -> None:
        """Take in the `row_of` a step."""
        self._open += row
        self._steps += 1
        if self._steps % self.width:
            return
        if self.count == self._per_block * len(self._blocks):
            joined = self._blocks[::2] + self._blocks[1::2]
            self._blocks[: len(joined)], self._blocks[len(joined) :] = joined, 0
            self._per_block *= 2
        self._open[2] = self._open[3:] @ self._open[3:] / self._open[0]
        self._blocks[self.count // self._per_block] += self._open
        self._open[:] = 0
        self.count += 1

    @staticmethod
    def row_of(step: Step) -> np.ndarray:
        squares = step.scatter + step.size * step.mean @ step.mean
        return np.concatenate([[step.size, squares, 0], step.size * step.mean])

    def moments(self) -> tuple[int, np.ndarray, float]:
        """n, g and tr C over the whole windows."""
        total = self._blocks.sum(0)
        mean = total[3:] / total[0]
        return int(total[0]), mean, float(total[1] / total[0] - mean @ mean)

    def timeline(self) -> tuple[float, np.ndarray]:
        """The examples in a full block, and the Gram matrix of those blocks' centred means."""
        full = self._blocks[: self.count // self._per_block]
        means = full[:, 3:] / full[:, :1]
        means -= means.mean(0)
        return float(full[:, 0].mean()), means @ means.T

    def ratio(self, n: int, mean: np.ndarray, trace: Estimate, rank: float) -> Estimate:
        """R = Σ m‖ḡ − g‖² / Σ tr C·(n − m)/(n − 1), summed over the windows of m examples each.

        `trace.stderr` is the error of a tr C that was measured apart from these steps, else 0.
        The error comes from the scatter between blocks. As few blocks can agree by chance, it is
        never below that of Gaussian windows whose covariance has this effective `rank`.
        """
        blocks = self._blocks[self._blocks[:, 0] > 0]
        sizes = blocks[:, 0]
        centring = sizes * (mean @ mean) - 2 * blocks[:, 3:] @ mean
        spread = np.maximum(blocks[:, 2] + centring, 0)
        expected = trace.value * (self.count * n - sizes.sum()) / (n - 1)
        value = float(spread.sum() / expected)
        reference = sizes if trace.stderr else blocks[:, 1] + centring
        residuals = spread / expected - value * reference / reference.sum()
        # Long blocks take in the correlation between short ones.
        coarse = np.array_split(residuals, min(_COARSE_BLOCKS, len(residuals)))
        variance = max(
            len(residuals) * residuals.var(ddof=1),
            len(coarse) * np.var([part.sum() for part in coarse], ddof=1),
            value**2 * 2 / (rank * (self.count - 1)),
        )
        return Estimate(value, math.sqrt(variance + (value * trace.stderr / trace.value) ** 2))


def effective_rank(gram: np.ndarray) -> float:
    """(tr Σ)² / tr Σ² of independent vectors with covariance Σ, from their centred Gram matrix."""
    dof, trace, squares = len(gram) - 1, np.trace(gram), np.square(gram).sum()
    # Each vector's own length adds trace²/dof to the squares, whatever Σ is.
    excess = squares - trace**2 / dof
    return max(1.0, float(trace**2 / excess)) if excess > 1e-9 * squares else 1.0
