"""All per-example gradients held in factored form, so that products need no backward pass."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.objective.chunking.chunks import Chunks
from sgd_dynamics.objective.layers.factored_gradients import Factor, Outer, Rows
from sgd_dynamics.objective.layers.kernels import inner_products
from sgd_dynamics.objective.per_example.splitting import PerExample

# A solve's products cost as much as this many columns of the Gram matrix, for each entry of a
# weight. Stored rows cost more, as memory traffic limits their products.
SOLVE_COST = {Outer: 64, Rows: 1600}
GRAM_BLOCK = 512


class Part(NamedTuple):
    """One chunk's factors, by the parameter's position."""

    rows: slice
    share: float
    factors: dict[int, Factor]


@dataclass
class StoredGradients:
    chunks: Chunks
    parts: list[Part]

    @classmethod
    def collect(cls, per_example: PerExample) -> "StoredGradients | None":
        """None if a parameter has no layer rule, or if they need over half of the budget."""
        chunks = per_example.chunks
        parts: list[Part] = []
        size = 0.0
        for graph, rows, share in chunks.graphs():
            seeds = graph.seeds(graph.loss.new_ones(graph.size))
            factors, rest = per_example.splitter(graph).split(*seeds, lambda factor: factor)
            needed = sum(f.elements() for f in factors.values()) * graph.loss.itemsize
            if rest or size + needed * (len(chunks.mine) - len(parts)) > chunks.memory / 2:
                size = torch.inf
                break
            size += needed
            chunks.reserve(needed)
            parts.append(Part(rows, share, {key: f.compact() for key, f in factors.items()}))
        if chunks.reduce(chunks.snapshot.theta.new_tensor(size)).isfinite():
            return cls(chunks, parts)
        chunks.reserved = 0.0
        return None

    def slopes(self, vectors: Tensor) -> Tensor:
        """g_z·v for the rows v of `vectors`, as (m, n)."""
        table = vectors.new_zeros(len(vectors), self.chunks.n)
        for row, vector in zip(table, vectors, strict=True):
            pieces = self._pieces(vector)
            for rows, share, factors in self.parts:
                for position, factor in factors.items():
                    row[rows].add_(factor.dot(pieces[position]), alpha=self.chunks.n * share)
        return self.chunks.reduce(table)

    def gradients(self, example_weights: Tensor) -> Tensor:
        """mean_z w_z g_z for the rows w of `example_weights`, as (m, d)."""
        sums = example_weights.new_zeros(len(example_weights), len(self.chunks.snapshot.theta))
        for total, weights in zip(sums, example_weights, strict=True):
            pieces = self._pieces(total)
            for rows, share, factors in self.parts:
                for position, factor in factors.items():
                    pieces[position].add_(factor.combine(weights[rows]), alpha=share)
        return self.chunks.reduce(sums)

    def squared_norms(self) -> Tensor:
        """‖g_z‖² in each parameter, (n, parameters)."""
        chunks = self.chunks
        table = chunks.snapshot.theta.new_zeros(chunks.n, len(chunks.weights))
        for rows, share, factors in self.parts:
            for position, factor in factors.items():
                table[rows, position] = (chunks.n * share) ** 2 * factor.squared_norms()
        return chunks.reduce(table)

    def _pieces(self, vector: Tensor) -> list[Tensor]:
        return [piece.flatten() for piece in self.chunks.snapshot.unflatten(vector)]

    @cached_property
    def gram(self) -> Tensor | None:
        """g_z·g_y as (n, n), if that is cheaper than the products of one solve."""
        if not self._gram_pays():
            return None
        chunks, n = self.chunks, self.chunks.n
        gram = chunks.snapshot.theta.new_zeros(n, n)
        for position in self.parts[0].factors:
            columns = zip(*(_matrices(part.factors[position]) for part in self.parts), strict=True)
            matrices = [self._stacked(column) for column in columns]
            for start in range(0, n, GRAM_BLOCK)[chunks.rank :: chunks.ranks]:  # the lower triangle
                end = start + GRAM_BLOCK
                block, *other = (inner_products(m[start:end], m[:end]) for m in matrices)
                gram[start:end, :end] += block.mul_(*other) if other else block
        scale = gram.new_zeros(n)
        for rows, share in zip(chunks.rows, chunks.shares, strict=True):
            scale[rows] = n * share
        return chunks.reduce(gram).tril_().add_(gram.tril(-1).T).mul_(scale).mul_(scale[:, None])

    def _stacked(self, pieces: tuple[Tensor, ...]) -> Tensor:
        """One matrix with every example's row, from one for each of this rank's chunks."""
        if len(self.chunks.parts) == 1:
            return pieces[0]
        whole = pieces[0].new_zeros(self.chunks.n, pieces[0].shape[1])
        for part, piece in zip(self.parts, pieces, strict=True):
            whole[part.rows] = piece
        return self.chunks.reduce(whole)

    def _gram_pays(self) -> bool:
        """It also needs factors of the same kinds and widths in all chunks of all ranks."""
        chunks, width = self.chunks, 0
        kinds = [{key: type(f) for key, f in part.factors.items()} for part in self.parts]
        if kinds and kinds == kinds[:1] * len(kinds) and {*kinds[0].values()} <= SOLVE_COST.keys():
            factors = self.parts[0].factors
            width = sum(matrix.shape[1] for f in factors.values() for matrix in _matrices(f))
            solve = sum(
                SOLVE_COST[type(f)] * chunks.weights[key].numel() for key, f in factors.items()
            )
            fits = 4 * chunks.n**2 * chunks.snapshot.theta.itemsize < chunks.memory / 4
            width = width if fits and chunks.n * width < solve else 0
        widths = torch.zeros(chunks.ranks, dtype=torch.int64, device=chunks.snapshot.device)
        widths[chunks.rank] = width
        return bool((chunks.reduce(widths) == width).all()) and width > 0


def _matrices(factor: Factor) -> list[Tensor]:
    """The matrices whose Gram matrices multiply to the factor's, entry by entry."""
    if isinstance(factor, Outer):
        return [factor.left[:, 0], factor.right[:, 0]]
    assert isinstance(factor, Rows)
    return [factor.rows]
