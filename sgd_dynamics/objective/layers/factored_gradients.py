"""One parameter's per-example gradients, in the smallest form that its layer allows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.layers.kernels import inner_products

CANCELLED = 1e-2


@dataclass(frozen=True)
class Rows:
    """The gradients themselves, (n, p)."""

    rows: Tensor

    def squared_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.rows, dim=1).square()

    def squares(self) -> Tensor:
        """Σ_z g_z², entry by entry."""
        return self.rows.square().sum(0)

    def dot(self, vector: Tensor) -> Tensor:
        return self.rows @ vector

    def combine(self, weights: Tensor) -> Tensor:
        return weights @ self.rows

    def compact(self) -> "Factor":
        return self

    def elements(self) -> int:
        return self.rows.numel()


@dataclass(frozen=True)
class Outer:
    """Gradients Σ_t left[z, t] right[z, t]ᵀ, from factors (n, T, a) and (n, T, b)."""

    left: Tensor
    right: Tensor

    def _factored_is_smaller(self) -> bool:
        (_, steps, a), b = self.left.shape, self.right.shape[2]
        return steps == 1 or steps * (a + b) < a * b

    def _rows(self) -> Rows:
        return Rows((self.left.mT @ self.right).flatten(1))

    def squared_norms(self) -> Tensor:
        if self.left.shape[1] == 1:
            return Rows(self.left[:, 0]).squared_norms() * Rows(self.right[:, 0]).squared_norms()
        if not self._factored_is_smaller():
            return self._rows().squared_norms()
        pairs = (self.left @ self.left.mT) * (self.right @ self.right.mT)
        norms = pairs.sum((1, 2))
        # Where the terms cancel, as in a finite difference, this sum loses twice the digits.
        if (norms < CANCELLED * pairs.diagonal(0, 1, 2).sum(1)).any():
            return torch.cat([rows.squared_norms() for rows in self._blocks()])
        return norms

    def squares(self) -> Tensor:
        n, steps, _ = self.left.shape
        if steps == 1:
            return Outer(self.left.square(), self.right.square()).combine(self.left.new_ones(n))
        return reduce(Tensor.add_, (rows.squares() for rows in self._blocks()))

    def _blocks(self) -> Iterator[Rows]:
        """The gradients themselves, a few examples at a time."""
        size = max(1, 2**22 // (self.left.shape[2] * self.right.shape[2]))
        for left, right in zip(self.left.split(size), self.right.split(size), strict=True):
            yield Outer(left, right)._rows()

    def dot(self, vector: Tensor) -> Tensor:
        image = inner_products(self.right.flatten(0, 1), vector.view(self.left.shape[2], -1))
        return (image.view_as(self.left) * self.left).sum((1, 2))

    def combine(self, weights: Tensor) -> Tensor:
        left = (self.left * weights[:, None, None]).flatten(0, 1)
        return inner_products(left.T, self.right.flatten(0, 1).T).flatten()

    def compact(self) -> "Factor":
        """The form in which to keep them for many products."""
        # Stored rows cost memory traffic alone, while factors cost T products.
        if self.left.shape[1] > 1:
            return self._rows()
        return Outer(self.left.contiguous(), self.right.contiguous())

    def elements(self) -> int:
        n, steps, a = self.left.shape
        return n * (a + self.right.shape[2] if steps == 1 else a * self.right.shape[2])


@dataclass(frozen=True)
class Lookup:
    """An embedding's gradients: `values` (n, T, a) added to the rows `index` (n, T) of a table."""

    index: Tensor
    values: Tensor
    table_rows: int

    def _cells(self) -> tuple[Tensor, Tensor]:
        """Each (example, row) that occurs, as example · table_rows + row, and its gradient."""
        n, _, width = self.values.shape
        examples = torch.arange(n, device=self.index.device)[:, None]
        cells, cell = (examples * self.table_rows + self.index).unique(return_inverse=True)
        sums = self.values.new_zeros(len(cells), width)
        return cells, sums.index_add_(0, cell.flatten(), self.values.flatten(0, 1))

    def squared_norms(self) -> Tensor:
        cells, sums = self._cells()
        norms = sums.new_zeros(len(self.values))
        return norms.index_add_(0, cells // self.table_rows, Rows(sums).squared_norms())

    def squares(self) -> Tensor:
        cells, sums = self._cells()
        table = sums.new_zeros(self.table_rows, sums.shape[1])
        return table.index_add_(0, cells % self.table_rows, sums.square()).flatten()

    def dot(self, vector: Tensor) -> Tensor:
        looked_up = torch.embedding(vector.view(self.table_rows, -1), self.index)
        return (looked_up * self.values).sum((1, 2))

    def combine(self, weights: Tensor) -> Tensor:
        values = (self.values * weights[:, None, None]).flatten(0, 1)
        table = values.new_zeros(self.table_rows, values.shape[1])
        return table.index_add_(0, self.index.flatten(), values).flatten()

    def compact(self) -> "Factor":
        return self if self.table_rows > self.index.shape[1] else self._rows()

    def _rows(self) -> Rows:
        n, _, width = self.values.shape
        rows = self.values.new_zeros(n, self.table_rows, width)
        index = self.index[..., None].expand_as(self.values)
        return Rows(rows.scatter_add_(1, index, self.values).flatten(1))

    def elements(self) -> int:
        return self.values.numel()


@dataclass(frozen=True)
class Tied:
    """The gradients of a table that is both an embedding and a linear layer's weight."""

    outer: Outer
    lookup: Lookup

    def _overlap(self) -> Tensor:
        """Twice the product of the two, in the rows that were looked up: (n, T, a)."""
        left, right = self.outer.left, self.outer.right
        picked = left.gather(2, self.lookup.index[:, None].expand(-1, left.shape[1], -1))
        return 2 * (picked.mT @ right) * self.lookup.values

    def squared_norms(self) -> Tensor:
        apart = self.outer.squared_norms() + self.lookup.squared_norms()
        return apart + self._overlap().sum((1, 2))

    def squares(self) -> Tensor:
        overlap = replace(self.lookup, values=self._overlap())
        ones = overlap.values.new_ones(len(overlap.values))
        return self.outer.squares() + self.lookup.squares() + overlap.combine(ones)

    def dot(self, vector: Tensor) -> Tensor:
        return self.outer.dot(vector) + self.lookup.dot(vector)

    def combine(self, weights: Tensor) -> Tensor:
        return self.outer.combine(weights) + self.lookup.combine(weights)

    def compact(self) -> "Factor":
        return Rows(self.outer._rows().rows + self.lookup._rows().rows)

    def elements(self) -> int:
        return self.lookup.values[:, 0].numel() * self.lookup.table_rows


Factor = Rows | Outer | Lookup | Tied


def inner(a: Factor, b: Factor) -> Tensor | None:
    """Each example's product of its two gradients (n,), where their form gives it at once."""
    if isinstance(a, Rows) and isinstance(b, Rows):
        return (a.rows * b.rows).sum(1)
    if isinstance(a, Outer) and isinstance(b, Outer):
        if a.left.shape[1] > max(a.left.shape[2], a.right.shape[2]):
            return inner(a._rows(), b._rows())
        return ((a.left @ b.left.mT) * (a.right @ b.right.mT)).sum((1, 2))
    return None


def summed(factors: list[Factor]) -> Factor:
    """The gradients of a parameter with several uses, from those of each use."""
    if len(factors) == 1:
        return factors[0]
    outers = [f for f in factors if isinstance(f, Outer)]
    lookups = [f for f in factors if isinstance(f, Lookup)]
    parts: list[Any] = []
    if outers:
        parts.append(Outer(_in_turn(f.left for f in outers), _in_turn(f.right for f in outers)))
    if lookups:
        index, values = _in_turn(f.index for f in lookups), _in_turn(f.values for f in lookups)
        parts.append(Lookup(index, values, lookups[0].table_rows))
    if rows := [f.rows for f in factors if isinstance(f, Rows)]:
        return Rows(reduce(torch.add, [*rows, *(part._rows().rows for part in parts)]))
    return parts[0] if len(parts) == 1 else Tied(*parts)


def _in_turn(uses: Iterable[Tensor]) -> Tensor:
    first, *others = uses
    return torch.cat([first, *others], dim=1) if others else first
