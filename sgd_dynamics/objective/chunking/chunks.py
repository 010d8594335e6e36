"""Keeps the chunks' graphs within a budget, weighs the chunks, and adds up their results."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from sgd_dynamics import torch_private
from sgd_dynamics.objective.autograd import Gradients
from sgd_dynamics.objective.chunking.cutting import GRAPH_FACTOR, WORK_FACTOR, Cutter, Family
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.chunking.heap import hold_heap
from sgd_dynamics.objective.chunking.loss_weights import NotAdditive, Sample, Scale
from sgd_dynamics.objective.chunking.ranks import Ranks
from sgd_dynamics.objective.collectives import all_reduce
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Checks, Survey


def default_memory(device: torch.device, distributed: bool) -> int:
    """Not what is free at the moment, since the budget decides how the data is cut."""
    if device.type != "cuda":
        return 4 * 2**30
    memory = torch.cuda.get_device_properties(device).total_memory // 4
    if not distributed:
        return memory
    least = torch.tensor(memory, device=device)
    all_reduce(least, dist.ReduceOp.MIN)
    return int(least)


class Chunks:
    """The objective as Σ_c share_c · loss_fn(chunk c).

    That is loss_fn of all examples at once, if it is a mean or a sum over them. Otherwise, and
    always with `per_batch`, it is the mean of loss_fn over the batches. A `parent` has other
    examples of the same loss at the same weights.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        survey: Survey,
        examples: Examples,
        memory: int,
        distributed: bool,
        per_batch: bool,
        parent: "Chunks | None" = None,
    ) -> None:
        self.parent = parent
        self.importance: Tensor | None = None
        # Only at these weights, since a loss can change and keep all its operations.
        self.findings: Checks = parent.findings if parent else Checks()
        self._given = snapshot, survey, memory, distributed, per_batch
        self.snapshot, self.survey = snapshot, survey
        self.memory, self.per_batch = memory, per_batch
        ranks = Ranks.of(distributed)
        self.rank, self.ranks, self.reduce = ranks.rank, ranks.count, ranks.reduce
        self.n = len(examples)
        self.batch_size = min(examples.batch_size or self.n, examples.population)
        # Where the loop's batches differ in size, each of so many still makes one step.
        self.steps = len(examples.batches) if per_batch and examples.given else None
        # Code that leaves autograd may write to the weights.
        theta = snapshot.theta.clone().requires_grad_() if survey.leaves_autograd else None
        self.weights = snapshot.weights(theta)
        self.reserved = 0.0  # bytes of the budget that others hold
        self._kept: dict[int, Graph] = {}
        self._heap: Tensor | None = None
        self._shares: list[float] | None = None
        self._resident = not snapshot.theta.is_cpu and examples.nbytes < memory / 8
        self.memory -= examples.nbytes * self._resident
        self._cutter = Cutter(snapshot, survey, examples, memory, ranks)
        self._by_batch = False  # whether every batch counts the same, whatever the loss
        self._cut(self._first_cut())

    def arguments(
        self, examples: Examples, draw: int
    ) -> tuple[Snapshot, Survey, Examples, int, bool, bool]:
        """Those of the same chunks for other examples, other noise and half of the budget."""
        snapshot, survey, memory, distributed, per_batch = self._given
        snapshot = snapshot.replaced(first_draw=draw)
        return snapshot, survey, examples, memory // 2, distributed, per_batch

    def _first_cut(self) -> list[Family]:
        return self._cutter.along_batches(join=True) if self.per_batch else self._cutter.freely()

    @property
    def interacting(self) -> bool:
        return self._cutter.interacting

    def _cut(self, families: list[Family]) -> None:
        self.parts = [part for family in families for part in family]
        if self._resident:  # moved once, not for each pass
            self.parts = [replace(p, data=self.snapshot.place(p.data)) for p in self.parts]
        self._families = [len(family) for family in families]
        ends = [0, *itertools.accumulate(part.size for part in self.parts)]
        self.rows = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._kept.clear()
        self._shares = [1 / len(self.parts)] * len(self.parts) if self._by_batch else None
        if len(self.parts) == 1 and self.batch_size == self.n:
            self._shares = [1.0]

    def _bytes(self, index: int) -> float:
        elements = self.parts[index].size * self.parts[index].example_elements()
        return GRAPH_FACTOR * self.survey.saved_bytes * elements + self.snapshot.theta.nbytes

    @property
    def graph_bytes(self) -> float:
        return sum(map(self._bytes, range(len(self.parts))))

    def reserve(self, size: float) -> None:
        """Take part of the budget for something else, dropping graphs to make room."""
        self.reserved += size
        while self._kept and self._room() < 0:
            self._kept.popitem()

    def _room(self) -> float:
        working = min(self.memory / 2, WORK_FACTOR * self._bytes(0))
        return self.memory - working - self.reserved - sum(map(self._bytes, self._kept))

    def build(self, chunk: Batch, draw: int = 0, importance: Tensor | None = None) -> Graph:
        return Graph(self.snapshot, self.survey, self.weights, chunk, draw, importance)

    def graph(self, index: int, keep: bool) -> Graph:
        # Anew for each sweep, since graphs that are kept fill the room below the block.
        if index == self.rank and self.snapshot.device.type == "cpu" and self._bytes(0) > 2**20:
            self._heap = hold_heap(2 * self._bytes(0), self._heap)
        if index in self._kept:
            return self._kept[index]
        importance = None if self.importance is None else self.importance[self.rows[index]]
        graph = self.build(self.parts[index], index, importance)
        if len(self.parts) == 1 or (keep and self._room() >= self._bytes(index)):
            self._kept[index] = graph
        return graph

    @property
    def mine(self) -> range:
        return range(self.rank, len(self.parts), self.ranks)

    # The shares

    def _sample(self, graph: Graph) -> Sample:
        if self.survey.loss_bends or (graph.penalized and not graph.attributable):
            raise NotAdditive
        return Sample.of(graph.result, graph.outputs, graph.result_layouts, graph.size)

    @cached_property
    def _scale(self) -> Scale | None:
        """None if the loss is not additive. Every rank finds the same one."""
        if self.parent:
            return self.parent._scale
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
        return self.parent.probe if self.parent else self.build(self.survey.probe)

    def weigh(self, graph: Graph, batches: int = 1) -> float:
        """NaN if the loss is not additive, and infinite if these batches differ in weight."""
        try:
            if self._scale is None:
                return math.nan
            sample = self._sample(graph)
            if self.per_batch and batches > 1 and not self._scale.same_by_batch(sample, batches):
                return math.inf
            return self._scale.weight(sample)
        except NotAdditive:
            return math.nan

    def _sweep(self, visit: Callable[[int, Graph], None], keep: bool) -> list[float]:
        """Visit this rank's graphs, finding the shares on the way if they are not yet known."""
        weights = torch.zeros(len(self.parts), dtype=self.snapshot.dtype, device="cpu")
        if self._shares is None and not self._additive:
            self._fall_back()
        for index in self.mine:
            graph = self.graph(index, keep)
            if self._shares is None:
                weights[index] = self.weigh(graph, self.parts[index].groups)
                if not weights[index].isfinite():
                    break
            visit(index, graph)
        if self._shares is not None:
            return self._shares
        weights = self.reduce(weights.to(self.snapshot.device)).cpu() if self.ranks > 1 else weights
        if weights.isinf().any():
            self._cut(self._cutter.along_batches(join=False))
        elif (shares := self._shares_from(weights.double())) is None:
            self._fall_back()
        else:
            self._shares = shares
            return shares
        return self._sweep(visit, keep)

    def _fall_back(self) -> None:
        self._by_batch = True
        self._cut(self._cutter.one_by_one())

    def _shares_from(self, weights: Tensor) -> list[float] | None:
        """None if no shares make these chunks add up to the loss."""
        assert self._scale is not None
        even = weights.new_tensor([part.size for part in self.parts]) / self.n
        if self.steps:
            pieces = even.split(self._families)
            groups = weights.new_tensor([part.groups for part in self.parts])
            even = torch.cat([own / own.sum() for own in pieces]) * groups / self.steps
        # Each chunk's loss holds the whole of a penalty, and so must count as its examples do.
        constant = self.has_constant
        if weights.isnan().any() or (self._scale.is_sum and constant):
            return None
        if self._scale.is_sum:
            return (weights * self.scale(self.n)).tolist()
        sizes = self._families if self.per_batch else len(self.parts)
        pairs = zip(weights.split(sizes), even.split(sizes), strict=True)
        shares = torch.cat([own / own.sum() * size.sum() for own, size in pairs])
        if torch.allclose(shares, even, rtol=1e-4, atol=0):
            return even.tolist()
        return None if constant or shares.isnan().any() else shares.tolist()

    def step(self, batch: Batch) -> list[tuple[Batch, float]]:
        """The passes and shares of the loss on these examples, scaled as the objective is."""
        parts = batch.split(self.batch_size) if self.per_batch or self.interacting else [batch]
        if self.adds_up:
            return [(part, self.scale(batch.size)) for part in parts]
        return [(part, part.size / batch.size) for part in parts]

    @property
    def shares(self) -> list[float]:
        return self._shares or self._sweep(lambda index, graph: None, keep=True)

    @property
    def is_sum(self) -> bool:
        """Whether loss_fn adds up its examples' terms, beside any penalty."""
        return self._scale is not None and self._scale.is_sum

    @property
    def has_constant(self) -> bool:
        """Whether the loss holds more than its examples' terms, as a penalty."""
        return self.probe.penalized or bool(self._scale and self._scale.constant)

    def scale(self, size: int) -> float:
        """What turns an additive loss_fn of this many examples into a value of the objective."""
        usual = self.n / self.steps if self.steps else self.batch_size
        return (usual if self.per_batch else self.n) / size if self.is_sum else 1.0

    @property
    def adds_up(self) -> bool:
        """Whether the objective grows with its examples, or with `per_batch` its batch size."""
        return self.is_sum and not (
            self.shares and self._by_batch and (self.per_batch or len(self.parts) > 1)
        )

    @cached_property
    def _additive(self) -> bool:
        if self.parent:
            return self.parent._additive
        if math.isnan(self.weigh(self.probe)):
            return False
        # A function of the mean passes for a mean where the two sides' losses happen to agree.
        assert self._scale is not None
        sample = self._sample(self.probe)
        rows = len(sample.output)
        try:
            for row in {0, rows // 2, rows - 1}:
                self._scale.weight(sample.mapped(lambda part, row=row: part[[row, row]]))
        except NotAdditive:
            return False
        return True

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
                        torch_private.add_each([a for a, _ in pairs], [b for _, b in pairs], share)
        return self.reduce(sums)
