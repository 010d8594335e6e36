"""Cuts the work into chunks, keeps their graphs within a budget, and adds up their results."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from sgd_dynamics.objective.autograd import Gradients
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.chunking.heap import hold_heap
from sgd_dynamics.objective.chunking.joined_groups import keep_apart, side_by_side
from sgd_dynamics.objective.chunking.loss_weights import NotAdditive, Sample, Scale
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey

CACHE_BYTES = 4 * 2**20  # for a chunk's largest activation, for each CPU thread
GRAPH_FACTOR = 3  # bytes in a graph with its backward pass, for each byte saved going forward
WORK_FACTOR = 4  # bytes at the peak of a third derivative, for each byte of the graph


def default_memory(device: torch.device, distributed: bool) -> int:
    """Not what is free at the moment, since the budget decides how the data is cut."""
    if device.type != "cuda":
        return 4 * 2**30
    memory = torch.cuda.get_device_properties(device).total_memory // 4
    if not distributed:
        return memory
    least = torch.tensor(memory, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)


def _launches_are_dear(device: torch.device) -> bool:
    return device.type != "cpu"


class Chunks:
    """The objective as `factor` · Σ_c share_c · loss_fn(chunk c)."""

    def __init__(
        self,
        snapshot: Snapshot,
        survey: Survey,
        examples: Examples,
        memory: int,
        distributed: bool,
    ) -> None:
        self.snapshot, self.survey, self.memory = snapshot, survey, memory
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.n = len(examples)
        self.weights = snapshot.weights()
        self.reserved = 0.0  # bytes of the budget that others hold
        self._kept: dict[int, Graph] = {}
        self._heap: Tensor | None = None
        self._shares: list[float] | None = None
        batches = self._batches(examples)
        if not snapshot.theta.is_cpu and examples.nbytes < memory / 8:  # once, not for each pass
            batches = [replace(batch, data=snapshot.place(batch.data)) for batch in batches]
            self.memory -= examples.nbytes
        self._cut([[batch] for batch in batches])

    def _batches(self, examples: Examples) -> list[Batch]:
        if not self.survey.divisible:
            groups = examples.groups()
            if len(groups) > 1 and groups[-1].size == 1 and self.survey.interacting:
                groups[-2:] = merge(groups[-2:])  # one example has no batch statistics
            return self._joined(groups) if _launches_are_dear(self.snapshot.device) else groups
        return [batch for run in merge(examples.batches) for batch in run.cut(self._pieces(run))]

    def _joined(self, groups: list[Batch]) -> list[Batch]:
        joined = side_by_side(groups, self._pieces) if self.survey.interacting else groups
        if len(joined) == len(groups):
            return groups
        mixed = not keep_apart(self.snapshot, self.survey, joined[self.rank :: self.ranks])
        return groups if self.reduce(self.snapshot.theta.new_tensor(mixed)) else joined

    def _pieces(self, run: Batch) -> int:
        """Each of as many examples as the cache holds, but enough to outweigh the weights."""
        saved = self.survey.saved_bytes * run.example_elements()
        size = self.memory / (2 * WORK_FACTOR * GRAPH_FACTOR * saved)
        if self.snapshot.device.type == "cpu":
            cache = CACHE_BYTES * torch.get_num_threads()
            cached = cache / (self.survey.largest_bytes * run.example_elements())
            size = min(size, max(cached, self.snapshot.theta.nbytes / saved))
        pieces = math.ceil(run.size / max(1, min(size, math.ceil(self.n / self.ranks))))
        return max(1, min(pieces, run.size // 2))  # a model's squeeze() would ruin a batch of one

    def _cut(self, parts: list[list[Batch]]) -> None:
        self.parts = parts
        ends = [0, *itertools.accumulate(sum(batch.size for batch in part) for part in parts)]
        self.rows = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._kept.clear()
        self._shares = [1.0] if len(parts) == 1 else None

    def _bytes(self, index: int) -> float:
        elements = sum(batch.size * batch.example_elements() for batch in self.parts[index])
        return GRAPH_FACTOR * self.survey.saved_bytes * elements + self.snapshot.theta.nbytes

    def reserve(self, size: float) -> None:
        """Take part of the budget for something else, dropping graphs to make room."""
        self.reserved += size
        while self._kept and self._room() < 0:
            self._kept.popitem()

    def _room(self) -> float:
        working = min(self.memory / 2, WORK_FACTOR * self._bytes(0))
        return self.memory - working - self.reserved - sum(map(self._bytes, self._kept))

    def build(self, chunk: list[Batch], seed: int = 0) -> Graph:
        return Graph(self.snapshot, self.survey, self.weights, chunk, seed)

    def graph(self, index: int, keep: bool) -> Graph:
        # Anew for each sweep, since graphs that are kept fill the room below the block.
        if index == self.rank and self.snapshot.device.type == "cpu" and self._bytes(0) > 2**20:
            self._heap = hold_heap(2 * self._bytes(0), self._heap)
        if index in self._kept:
            return self._kept[index]
        graph = self.build(self.parts[index], index)
        if len(self.parts) == 1 or (keep and self._room() >= self._bytes(index)):
            self._kept[index] = graph
        return graph

    @property
    def mine(self) -> range:
        return range(self.rank, len(self.parts), self.ranks)

    def reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, in place."""
        if self.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    # The shares

    def _sample(self, graph: Graph) -> Sample:
        if graph.penalized and not graph.attributable:
            raise NotAdditive
        return Sample.of(graph.result, graph.outputs, graph.result_layouts, graph.size)

    @cached_property
    def _scale(self) -> Scale | None:
        """None if the loss is not additive. Every rank finds the same one."""
        graphs = itertools.chain(
            [self.probe], (self.graph(index, keep=False) for index in range(len(self.parts)))
        )
        try:
            return next(
                filter(None, (Scale.find(self.snapshot, self._sample(g)) for g in graphs)), None
            )
        except NotAdditive:
            return None

    @cached_property
    def probe(self) -> Graph:
        return self.build([self.survey.probe])

    def _weigh(self, graph: Graph) -> float:
        """NaN if the loss is not additive."""
        try:
            return self._scale.weight(self._sample(graph)) if self._scale else math.nan
        except NotAdditive:
            return math.nan

    def _sweep(self, visit: Callable[[int, Graph], None], keep: bool) -> list[float]:
        """Visit this rank's graphs, finding the shares on the way if they are not yet known."""
        weights = torch.zeros(len(self.parts), dtype=torch.float64, device="cpu")
        for index in self.mine:
            graph = self.graph(index, keep)
            if self._shares is None:
                weights[index] = self._weigh(graph) if self._additive else math.nan
                if weights[index].isnan():
                    break
            visit(index, graph)
        if self._shares is not None:
            return self._shares
        weights = self.reduce(weights.to(self.snapshot.device)).cpu() if self.ranks > 1 else weights
        shares = weights if self.is_sum else weights / weights.sum()
        sizes = shares.new_tensor([rows.stop - rows.start for rows in self.rows])
        # Each chunk's loss holds the whole of a penalty, and so must count as its examples do.
        uneven = not torch.allclose(shares, sizes / self.n, rtol=1e-4, atol=0)
        constant = self.probe.penalized or (self._scale is not None and self._scale.constant)
        if shares.isnan().any() or (uneven and constant):
            batches = [batch for part in self.parts for batch in part]
            self._cut([merge(batches) if self.survey.divisible else batches])
            return self._sweep(visit, keep)
        self._shares = (shares if uneven else sizes / self.n).tolist()
        return self._shares

    @property
    def shares(self) -> list[float]:
        return self._shares or self._sweep(lambda index, graph: None, keep=True)

    @property
    def is_sum(self) -> bool:
        return self._scale is not None and self._scale.is_sum

    @cached_property
    def _additive(self) -> bool:
        return not math.isnan(self._weigh(self.probe))

    @property
    def separable(self) -> bool:
        """Whether each example has a loss of its own."""
        return self.probe.attributable and self._additive

    # Sums

    def per_example(
        self,
        function: Callable[[Graph, slice], Tensor],
        width: int,
        power: int = 1,
        keep: bool = True,
    ) -> Tensor:
        """Stack `function`'s (size, width) results, each times (n · its share) ** power."""
        table = self.snapshot.theta.new_zeros(self.n, width)

        def fill(index: int, graph: Graph) -> None:
            table[self.rows[index]] = function(graph, self.rows[index]).detach()

        shares = self._sweep(fill, keep)
        for index, (rows, share) in enumerate(zip(self.rows, shares, strict=True)):
            counts = share != 0 and index in self.mine
            table[rows] = table[rows] * (self.n * share) ** power if counts else 0
        return self.reduce(table)

    def graphs(self) -> Iterator[tuple[Graph, slice, float]]:
        """This rank's graphs that count, each with its examples and its share."""
        shares = self.shares
        for index in self.mine:
            if shares[index] != 0:
                yield self.graph(index, keep=True), self.rows[index], shares[index]

    def total(self, function: Callable[[Graph, slice], Iterable[Gradients]], count: int) -> Tensor:
        """Σ_c share_c · each of the `count` vectors that `function` gives, as (count, d)."""
        sums = self.snapshot.theta.new_zeros(count, len(self.snapshot.theta))
        targets = [self.snapshot.unflatten(row) for row in sums]
        for graph, rows, share in self.graphs():
            for target, parts in zip(targets, function(graph, rows), strict=True):
                pairs = [(a, b) for a, b in zip(target, parts, strict=True) if b is not None]
                with torch.no_grad():
                    if pairs:
                        torch._foreach_add_(*map(list, zip(*pairs, strict=True)), alpha=share)
        return self.reduce(sums)
