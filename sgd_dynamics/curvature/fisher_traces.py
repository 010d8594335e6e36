"""The traces of the Fisher and the empirical Fisher matrix, as means of squared norms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.curvature.fisher_diagonal import chunk_generator
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.per_example.norms import EXACT_PASSES, Norms, Passes, pass_norms
from sgd_dynamics.statistics import student

DEFAULT_TOL = 0.01
MIN_FREEDOM = 12  # degrees of freedom behind a standard error
MAX_PASSES = 1024


class Trace(NamedTuple):
    total: Estimate
    terms: Tensor | None  # (n, parameters), with mean row sum `total`, if examples are told apart

    def times(self, factor: float) -> "Trace":
        total = Estimate(factor * self.total.value, abs(factor) * self.total.stderr)
        return Trace(total, None if self.terms is None else factor * self.terms)


def fisher_trace(
    objective: Objective, fisher: bool, tol: float | None = None, less: float = 0.0, seed: int = 0
) -> Trace:
    """Exact if that is cheap; else until the standard error is `tol` of the trace − `less`."""
    factor = objective.factor ** (1 if fisher else 2)
    with untouched(objective.device):
        traces = objective.shared(
            ("traces", fisher, seed), lambda: _Traces(objective.norms(fisher), seed)
        )
        return traces.compute(tol, less / factor).times(factor)


class _Traces:
    def __init__(self, norms: Norms, seed: int) -> None:
        self.seed = seed
        self.norms, self.chunks, self.pooled = norms, norms.chunks, norms.pooled
        probe = self.chunks.probe
        self._samples = probe.loss.new_zeros(self.chunks.n, 0)  # one column for each pass
        self._sums = probe.loss.new_zeros(self.chunks.n, len(probe.weights))

    def compute(self, tol: float | None, less: float) -> Trace:
        cells = len(self.chunks.parts) if self.pooled else self.chunks.n
        wanted: float = 1 + math.ceil(MIN_FREEDOM / cells)
        if tol is None and self.norms.exact_passes <= EXACT_PASSES:
            wanted = math.inf
        while self.norms.known is None:
            done = self._samples.shape[1]
            if wanted - done >= self.norms.exact_passes and self.norms.exact_passes <= MAX_PASSES:
                break
            if wanted > done:
                self._sample(int(min(wanted, max(4 * done, MIN_FREEDOM + 1), MAX_PASSES)) - done)
            trace, done = self._estimate(), self._samples.shape[1]
            allowed = (tol or DEFAULT_TOL) * abs(trace.total.value - less)
            if not trace.total.stderr > allowed or done >= MAX_PASSES:
                return trace
            wanted = math.ceil(min(done * (trace.total.stderr / (allowed + 1e-30)) ** 2, 1e9))
        terms = self.norms.exact()
        return Trace(Estimate(float(self._weighted(terms).sum(1).mean())), terms)

    def _sample(self, count: int) -> None:
        done = self._samples.shape[1]

        def draws(graph: Graph, rows: slice) -> Tensor:
            splitter = self.norms.per_example.splitter(graph)
            passes = Passes(graph, self.norms.fisher)
            generator = chunk_generator(graph, rows, self.seed + done, 2)
            columns, sums = [], torch.zeros_like(self._sums[rows])
            for _ in range(count):
                own, pooled = pass_norms(splitter, passes.sampled(generator))
                sums += own + pooled / graph.size
                columns.append(own.sum(1) + pooled.sum() / graph.size)
            pooled_here = graph.loss.new_full((graph.size,), bool(splitter.others))
            return torch.column_stack([pooled_here, *columns, sums])

        width = 1 + count + self._sums.shape[1]
        table = self.norms.table(draws, width, keep=self.pooled)
        self.pooled |= bool(table[:, 0].any())
        self._samples = torch.cat([self._samples, table[:, 1 : 1 + count]], dim=1)
        self._sums += table[:, 1 + count :]

    def _estimate(self) -> Trace:
        cells = self._weighted(self._samples) / self.chunks.n
        passes = cells.shape[1]
        if self.pooled:
            cells = torch.stack([cells[rows].sum(0) for rows in self.chunks.rows])
        variance = float(cells.var(1).sum()) / passes * student(len(cells) * (passes - 1))
        total = Estimate(float(cells.mean(1).sum()), math.sqrt(variance))
        return Trace(total, None if self.pooled else self._sums / passes)

    def _weighted(self, table: Tensor) -> Tensor:
        importance = self.chunks.importance
        return table if importance is None else table * importance[:, None]
