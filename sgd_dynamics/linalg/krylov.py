"""A Krylov basis that can grow from several starting vectors, one product at a time.

Coordinates are float64 NumPy arrays, whose small operations take a fraction of PyTorch's time.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgd_dynamics.linalg.operator import Operator
from sgd_dynamics.linalg.shards import WHOLE, Shards

Array = NDArray[np.float64]
STRIP = 2**20  # entries of a row that are summed or copied at a time


class Ritz(NamedTuple):
    """The best eigenpairs within a basis, largest first."""

    values: Array  # (applied,)
    vectors: Array  # (applied, applied), a column of coordinates for each
    residuals: Array  # (pending, applied), each residual's coordinates in the pending rows


class KrylovBasis:
    """Orthonormal rows: first the `applied` ones, whose products are known, then pending ones.

    The product of every applied row lies in the span of all rows, and `images` holds its
    coordinates. So residuals cost no work of size d, and no product needs to be stored.
    `marked` holds the coordinates of one more vector, and follows every change of basis.
    With `shards`, the rows and the operator's vectors are this rank's parts of `dim` entries.
    """

    def __init__(self, operator: Operator, capacity: int, shards: Shards = WHOLE) -> None:
        self.operator, self.shards, self.dim = operator, shards, shards.entries or operator.dim
        self.rows = torch.empty(
            capacity, operator.dim, dtype=operator.dtype, device=operator.device
        )
        self.images, self.marked = np.zeros((capacity, capacity)), np.zeros(capacity)
        self.size = self.applied = self.products = 0

    def add(self, vector: Tensor) -> Array:
        """Extend the span by `vector`, which is consumed, and return its coordinates."""
        coordinates, size = np.zeros(len(self.rows)), self.size
        # Most of a product lies along the latest rows, and they are cheap to take out first.
        latest = max(0, self.applied - 1)
        early = [self._remove(vector, self.rows[latest:size])]
        for _ in range(3):
            overlap = self._remove(vector, self.rows[:size])
            # One long float32 sum would drift. All numbers go to the host together.
            squares = [(strip @ strip)[None] for strip in vector.split(STRIP)]
            if self.shards.entries:
                squares = [self.shards.total(torch.cat(squares).sum(0, keepdim=True))]
            numbers = torch.cat([overlap, *early, *squares]).cpu().double().numpy()
            removed, square = numbers[:size], numbers[-len(squares) :].sum()
            if not np.isfinite(removed).all():
                return coordinates + math.nan
            coordinates[:size] += removed
            if early:
                coordinates[latest:size] += numbers[size : -len(squares)]
            in_range = 1e-25 < square < 1e35
            length, early = square**0.5 if in_range else self._precise_norm(vector), []
            # A pass that removes much of a vector leaves rounding errors that need another.
            if not length <= math.hypot(*removed) and size < self.dim:
                torch.div(vector, length, out=self.rows[size])
                coordinates[size] = length
                self.size += 1
                break
        return coordinates

    def apply(self, direction: Array) -> None:
        """Spend one product on a combination of the pending rows."""
        pending = slice(self.applied, self.size)
        if len(direction) > 1:
            self._recombine(pending, np.linalg.qr(direction[:, None], mode="complete")[0])
        product = (self.operator @ self.rows[self.applied, :, None])[:, 0]
        self.images[:, self.applied] = self.add(product)
        self.applied += 1
        self.products += 1

    def ritz(self) -> Ritz:
        projected = self.images[: self.applied, : self.applied]
        # NumPy's own threads would compete with PyTorch's.
        found = torch.linalg.eigh(torch.from_numpy((projected + projected.T) / 2))
        values, vectors = (part.numpy()[..., ::-1].copy() for part in found)
        coupling = self.images[self.applied : self.size, : self.applied]
        return Ritz(values, vectors, coupling @ vectors)

    def tensor(self, array: Array) -> Tensor:
        """With the rows' dtype and device."""
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.rows)

    def combine(self, coordinates: Array) -> Tensor:
        """The vectors (m, d) with the given coordinates (rows, m)."""
        return self.tensor(coordinates.T) @ self.rows[: len(coordinates)]

    def shrink(self, ritz: Ritz, keep: int) -> None:
        """Replace the applied rows by the top `keep` Ritz vectors."""
        pending = self.size - self.applied
        coordinates = np.zeros((self.size, keep + pending))
        coordinates[: self.applied, :keep] = ritz.vectors[:, :keep]
        coordinates[self.applied :, keep:] = np.eye(pending)
        self._recombine(slice(0, self.size), coordinates)
        self.applied, self.size = keep, keep + pending
        self.images[:] = 0
        self.images[:keep, :keep] = np.diag(ritz.values[:keep])
        self.images[keep : self.size, :keep] = ritz.residuals[:, :keep]

    def _recombine(self, rows: slice, coordinates: Array) -> None:
        # In strips, so that a basis that fills the memory is never held twice.
        mixture = self.tensor(coordinates.T)
        for strip in self.rows[rows].split(max(1, 2 * STRIP // len(mixture)), dim=1):
            strip[: len(mixture)] = mixture @ strip
        for table in (self.images, self.marked):
            mixed = coordinates.T @ table[rows]
            table[rows] = 0
            table[rows][: len(mixed)] = mixed

    def _remove(self, vector: Tensor, rows: Tensor) -> Tensor:
        """Take out its parts along the rows, and return them."""
        overlap = self.shards.total(rows @ vector) if len(rows) else rows @ vector
        vector.addmv_(rows.T, overlap, alpha=-1)
        return overlap

    def _precise_norm(self, vector: Tensor) -> float:
        return self.shards.norm((vector if self.shards.entries else vector.cpu()).double())
