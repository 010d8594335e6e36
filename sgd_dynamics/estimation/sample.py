"""Some examples, how they were chosen, and each one's term in the quantities that are means."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor

from sgd_dynamics.curvature.fisher_diagonal import chunk_generator
from sgd_dynamics.curvature.fisher_traces import fisher_trace
from sgd_dynamics.linalg import random_signs
from sgd_dynamics.objective import Examples, Objective, untouched
from sgd_dynamics.objective.autograd import Gradients, pull
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.per_example.norms import Passes
from sgd_dynamics.statistics import Design, Terms, batch_variance_factor, on_host

FEWEST_BATCHES = 4  # behind an error that is taken from whole batches
GROUPING_ERROR = 0.01  # What uneven divisors may leave in a mean, over the spread of its terms.


def varies(objective: Objective) -> bool:
    """Whether it is one draw even on all the data: of its noise, or of the batches that it sees."""
    if objective.noisy or objective.sharded or not objective.examples.mixed:
        return objective.noisy
    if objective.feels_collation:
        return True
    if objective.interacting or not objective.separable:
        return objective.interacting or not objective.by_differences
    return objective.divisor_spread > GROUPING_ERROR**2 * objective.examples.population


def uniform_design(objective: Objective, population: int) -> Design:
    """That of the objective's examples."""
    effect = objective.examples.design_effect
    factor = batch_variance_factor(population, objective.n, replacement=varies(objective))
    steps = by_steps(objective)
    by_batch = factor and (
        effect > 1 or objective.interacting or steps or objective.feels_collation
    )
    cells = batch_numbers(objective.examples) if by_batch else None
    effect = effect if math.isfinite(effect) else math.nan
    if cells is None or cells[-1] < FEWEST_BATCHES - 1:
        return Design(factor, effect=effect)
    return Design(factor, effect=effect, cells=cells, steps=steps)


def by_steps(objective: Objective) -> bool:
    """Whether its batches differ in size and yet count alike."""
    return not objective.sharded and bool(objective.chunks.steps)


def batch_numbers(examples: Examples) -> Tensor:
    """The batch that each example is in, (n,)."""
    sizes = [group.size for group in examples.groups()]
    return torch.repeat_interleave(torch.tensor(sizes, device="cpu"))


@dataclass(eq=False)
class Sample:
    """Where the loss has no term for each example, a batch's examples share the batch's term."""

    objective: Objective
    design: Design
    seed: int = 0  # of the random probes

    def release(self) -> None:
        """Let go of the graphs. They are built again if they are needed."""
        self.objective = self.objective.rescaled(1.0)

    def gradient(self) -> Tensor:
        """From the pass that splits it into examples where there is one, as that serves more."""
        if self.objective.separable:
            self.objective.store_gradients()
        return self.objective.gradient()

    def losses(self) -> Terms:
        """Known by batch, from forward passes."""
        objective, groups = self.objective, self.objective.examples.groups()
        scales = [objective.batch_scale(group) for group in groups]
        values = on_host(objective.forward_only().along(objective.theta, [0.0], groups)[0])
        cells = batch_numbers(objective.examples)
        return Terms((values * values.new_tensor(scales))[cells], cells)

    def slopes(self, v: Tensor) -> Terms:
        """g_z·v."""
        if self.objective.separable:
            return Terms(self.objective.slopes(v))
        if self.objective.by_differences:
            return self._by_batch(lambda part: part.gradient(), v)
        return self._by_chunk(lambda graph: graph.gradient, v)

    def curvatures(self, directions: Tensor, pairs: Sequence[tuple[int, int]]) -> list[Terms]:
        """v_iᵀH_z v_j for each pair (i, j) of columns."""
        lefts, rights = (directions.T[list(side)].T for side in zip(*pairs, strict=True))
        if self.objective.separable:
            return [Terms(column) for column in self.objective.curvatures(lefts, rights).T]
        if self.objective.by_differences:
            products = (methodcaller("hessian_product", right) for right in rights.T)
            return list(map(self._by_batch, products, lefts.T))
        return [
            self._by_chunk(partial(Graph.hessian_product, vector=self._parts(left)), right)
            for left, right in zip(lefts.T, rights.T, strict=True)
        ]

    def fisher_curvatures(self, v: Tensor) -> Terms:
        """vᵀF_z v."""
        objective, chunks, parts = self.objective, self.objective.chunks, self._parts(v)
        if not objective.separable:
            return self._by_chunk(partial(Graph.fisher_product, vector=parts), v)
        with untouched(objective.device):
            table = chunks.per_example(lambda graph, _: graph.fisher_curvatures(parts)[:, None], 1)
        return Terms(objective.factor * table[:, 0])

    def squared_norms(self, fisher: bool, tol: float, cells: int) -> Terms:
        """The terms of the Fisher trace, or else of the empirical Fisher trace.

        Layer rules give each example's, with a relative error of `tol` from drawing labels.
        Without them, a backward pass is spent on each of about `cells` cells of examples.
        """
        objective = self.objective
        with untouched(objective.device):
            if not objective.separable or objective.norms(fisher).pooled:
                return self._squared_norms_by_cell(fisher, cells)
        trace = fisher_trace(objective, fisher, tol, seed=self.seed)
        if trace.terms is None:
            return self._squared_norms_by_cell(fisher, cells)
        return Terms(trace.terms.sum(1), noise=trace.total.stderr)

    @property
    def _weights(self) -> Tensor:
        return self.design.weighted(torch.ones(self.objective.n, device="cpu"))

    def _parts(self, v: Tensor) -> list[Tensor]:
        return self.objective.chunks.snapshot.unflatten(v.contiguous())

    def _by_batch(self, vector: Callable[[Objective], Tensor], v: Tensor) -> Terms:
        """The product of v with a vector of each batch's objective."""
        objective, examples = self.objective, self.objective.examples
        groups = enumerate(examples.groups(), self.seed)
        parts = (objective.part(replace(examples, batches=[g]), draw) for draw, g in groups)
        values = objective.shards.total(torch.stack([v @ vector(part) for part in parts])).cpu()
        cells = batch_numbers(examples)
        if by_steps(objective):
            values *= objective.n / len(values) / cells.bincount()
        return Terms(values[cells], cells)

    def _by_chunk(self, vector: Callable[[Graph], Gradients], v: Tensor) -> Terms:
        """The product of v with a vector of each chunk."""
        chunks = self.objective.chunks

        def spread(graph: Graph, _: slice) -> Tensor:
            return (chunks.snapshot.flatten(vector(graph)) @ v / graph.size).expand(graph.size, 1)

        with untouched(self.objective.device):
            values = self.objective.factor * chunks.per_example(spread, 1)[:, 0]
        return Terms(on_host(values) / self._weights, self._cells(lambda size: 1))

    def _cells(self, count: Callable[[int], int]) -> Tensor:
        """Each example's cell, if a chunk of a size is dealt to up to `count(size)` cells."""
        chunks = self.objective.chunks.rows
        return torch.cat([self._dealt(rows, count(rows.stop - rows.start)) for rows in chunks])

    def _dealt(self, rows: slice, count: int) -> Tensor:
        """Where only batches are independent, a cell holds whole ones or lies within one."""
        places, batches = torch.arange(rows.stop - rows.start, device="cpu"), self.design.cells
        own = 0 * places if batches is None else batches[rows] - batches[rows.start]
        kinds = int(own[-1]) + 1
        return rows.start + (own + kinds * (places % max(1, count // kinds))) % count

    def _squared_norms_by_cell(self, fisher: bool, cells: int) -> Terms:
        """The squared norm of a sum with random signs has the mean of the terms' sum."""
        objective, separable = self.objective, self.objective.separable
        weights = self._weights.to(objective.dtype).to(objective.device)

        def count(size: int) -> int:
            return min(size, math.ceil(cells * size / objective.n))

        def norms(graph: Graph, rows: slice) -> Tensor:
            generator, own = chunk_generator(graph, rows, self.seed, 3), weights[rows]
            passes, table = Passes(graph, fisher), torch.zeros_like(own)
            dealt = self._dealt(rows, count(graph.size) if separable else 1)
            repeats = 1 if separable else count(graph.size)
            for members in (dealt == dealt.unique()[:, None]).to(own).repeat(repeats, 1):
                scale = members * own.sqrt() if separable else None
                for sign, roots, seeds in passes.sampled(generator, scale):
                    parts = [p for p in pull(roots, seeds, graph.weights) if p is not None]
                    total = sign * torch.nn.utils.get_total_norm(parts).square()
                    table += members * total / (members.sum() * repeats)
            return (table / own)[:, None]

        power = 1 if fisher else 2
        values = objective.factor**power * objective.chunks.per_example(norms, 1, power)[:, 0]
        return Terms(values, self._cells(count if separable else lambda size: 1))

    def noise_direction(self, generator: torch.Generator) -> Tensor:
        """A random vector that lies mostly along the directions in which gradients are largest."""
        objective = self.objective
        if not objective.separable:
            return objective.gradient()
        roots = self._weights.sqrt()
        return objective.gradient(roots * random_signs((objective.n,), roots, generator))
