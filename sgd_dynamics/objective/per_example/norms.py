"""Squared norms of per-example gradients, from the backward passes over a chunk.

One backward pass gives every example's norm in the layers that have a rule. For the others, the
squared norm of a sum with random signs has the right mean, and taking the examples one at a time
is exact. The Fisher matrix needs a pass for each output as well, or random signs on those too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sgd_dynamics.linalg import random_signs
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.per_example.loss_hessian_sqrt import curvature_root
from sgd_dynamics.objective.per_example.splitting import PerExample, Splitter

EXACT_PASSES = 64  # the most backward passes spent on exactness when no tolerance is given

Pass = tuple[float, list[Tensor], list[Tensor]]  # sign, roots, cotangents


@dataclass
class Passes:
    """The backward passes over one graph."""

    graph: Graph
    fisher: bool

    def __post_init__(self) -> None:
        self.root = curvature_root(self.graph.heads) if self.fisher else None

    def sampled(self, generator: torch.Generator, scale: Tensor | None = None) -> Iterator[Pass]:
        """With each example's part times its `scale` (size,), if that is given."""
        graph = self.graph
        if self.root is None:
            signs = random_signs((graph.size,), graph.loss, generator)
            yield 1.0, *graph.seeds(signs if scale is None else signs * scale)
            return
        heads = graph.heads.tensors
        noise = [random_signs(tuple(head.shape), head, generator) for head in heads]
        for sign, vector in self.root(noise):
            yield sign, heads, vector if scale is None else graph.weigh(vector, scale)

    def exact(self, chosen: Tensor) -> Iterator[Pass]:
        """For the examples at which `chosen` (size,) is 1."""
        graph = self.graph
        if self.root is None:
            yield 1.0, *graph.seeds(chosen)
            return
        heads = graph.heads.tensors
        for index, (head, layout) in enumerate(zip(heads, graph.layouts, strict=True)):
            assert layout is not None
            for entry in range(head.numel() // graph.size):
                basis = [torch.zeros_like(head) for head in heads]
                parts = layout.split(basis[index], graph.size)
                place = torch.unravel_index(torch.tensor(entry), parts.shape[1:])
                parts.movedim(0, -1)[place] = chosen
                yield from ((sign, heads, vector) for sign, vector in self.root(basis))


def pass_norms(splitter: Splitter, passes: Iterator[Pass]) -> tuple[Tensor, Tensor]:
    """Squared norms by example and parameter, and by parameter for those without a rule."""
    graph = splitter.graph
    own = graph.loss.new_zeros(graph.size, len(graph.weights))
    pooled = graph.loss.new_zeros(len(graph.weights))
    for sign, roots, cotangents in passes:
        norms, rest = splitter.split(roots, cotangents, lambda factor: factor.squared_norms())
        for key, column in norms.items():
            own[:, key].add_(column, alpha=sign)
        for key, gradient in rest.items():
            pooled[key] += sign * gradient.square().sum()
    return own, pooled


class Norms:
    """The squared norms behind the Fisher trace, or else behind the empirical Fisher trace."""

    def __init__(self, per_example: PerExample, fisher: bool) -> None:
        self.per_example, self.chunks, self.fisher = per_example, per_example.chunks, fisher
        probe = self.chunks.probe
        self.pooled = bool(per_example.splitter(probe).others)
        largest = max(rows.stop - rows.start for rows in self.chunks.rows)
        outputs = sum(map(torch.numel, probe.outputs)) / probe.size if fisher else 1
        self.exact_passes = outputs * (largest if self.pooled else 1)
        self.known: Tensor | None = None

    def exact(self) -> Tensor:
        """By example and parameter, (n, parameters)."""

        def terms(graph: Graph, rows: slice) -> Tensor:
            splitter, passes = self.per_example.splitter(graph), Passes(graph, self.fisher)
            own, _ = pass_norms(splitter, passes.exact(graph.loss.new_ones(graph.size)))
            if splitter.others:
                splitter.taps = {}
                for z, chosen in enumerate(graph.loss.new_ones(graph.size).diag()):
                    own[z] += pass_norms(splitter, passes.exact(chosen))[1]
            return own

        if self.known is None:
            self.known = self.table(terms, len(self.chunks.weights), keep=False)
        return self.known

    def table(self, function: Callable[[Graph, slice], Tensor], width: int, keep: bool) -> Tensor:
        # The Fisher matrix is linear in the loss, and the empirical one quadratic.
        return self.chunks.per_example(function, width, 1 if self.fisher else 2, keep)
