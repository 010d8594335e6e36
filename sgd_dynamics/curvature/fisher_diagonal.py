"""The diagonals of the Fisher and the empirical Fisher matrix.

Both are sums of outer products, so their diagonals are sums of squares. Sampled that way, each
entry errs in proportion to its size, while a probe z ⊙ Az would take noise from its whole row.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.per_example.norms import EXACT_PASSES, Pass, Passes
from sgd_dynamics.objective.per_example.splitting import Splitter
from sgd_dynamics.seeds import torch_generator


def fisher_diagonal(objective: Objective, fisher: bool, seed: int | None = None) -> Tensor | None:
    """One unbiased draw, or without a seed exact. Call it under `untouched`.

    It is None if exactness would take too many passes.
    """
    if seed is None and objective.norms(fisher).exact_passes > EXACT_PASSES:
        return None
    chunks = objective.chunks
    total = torch.zeros_like(chunks.snapshot.theta)
    parts = [part.view(-1) for part in chunks.snapshot.unflatten(total)]
    for graph, rows, share in chunks.graphs():
        splitter, passes = objective.per_example.splitter(graph), Passes(graph, fisher)
        if seed is None:
            squares = _exact_squares(splitter, passes)
        else:
            squares = _squares(splitter, passes.sampled(chunk_generator(graph, rows, seed, 0)))
        # The Fisher matrix is linear in the loss, and the empirical one quadratic.
        scale = share if fisher else chunks.n * share**2
        for position, sign, square in squares:
            parts[position].add_(square, alpha=sign * scale)
    return chunks.reduce(total).mul_(objective.factor ** (1 if fisher else 2))


def _squares(splitter: Splitter, passes: Iterator[Pass]) -> Iterator[tuple[int, float, Tensor]]:
    for sign, roots, cotangents in passes:
        squares, rest = splitter.split(roots, cotangents, lambda factor: factor.squares())
        yield from ((position, sign, square) for position, square in squares.items())
        yield from ((position, sign, total.square().flatten()) for position, total in rest.items())


def _exact_squares(splitter: Splitter, passes: Passes) -> Iterator[tuple[int, float, Tensor]]:
    ones = splitter.graph.loss.new_ones(splitter.graph.size)
    together = _squares(splitter, passes.exact(ones))
    yield from (square for square in together if square[0] in splitter.taps)
    if splitter.others:
        splitter.taps = {}
        for chosen in ones.diag():
            yield from _squares(splitter, passes.exact(chosen))


def chunk_generator(graph: Graph, rows: slice, seed: int, purpose: int) -> torch.Generator:
    """A stream of its own for each chunk, seed and purpose, whichever rank has the chunk."""
    return torch_generator(seed, rows.start, purpose, device=graph.loss.device)
