"""A model's outputs without its graph, from which the loss and its slopes cost almost nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.chunking.chunks import Chunks
from sgd_dynamics.objective.chunking.cutting import Cutter
from sgd_dynamics.objective.chunking.joined_groups import side_by_side
from sgd_dynamics.objective.chunking.ranks import Ranks
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.layout import Layout
from sgd_dynamics.objective.data.trees import tensors, with_tensors
from sgd_dynamics.objective.random_streams import seed_noise

JOINED_BYTES = 2**22


@dataclass
class Outputs:
    """(output, target) of `size` examples. Their losses are on the scale of the objective."""

    chunks: Chunks
    result: Any
    size: int

    @cached_property
    def _used(self) -> list[int]:
        probe = self.chunks.probe
        everything = enumerate(tensors(probe.result))
        return [i for i, tensor in everything if any(tensor is out for out in probe.outputs)]

    @cached_property
    def heads(self) -> list[Tensor]:
        """The outputs that the loss is differentiated by."""
        everything = tensors(self.result)
        return [everything[i].detach().requires_grad_() for i in self._used]

    @property
    def head_layouts(self) -> list[Layout]:
        return [self.chunks.survey.layouts[i] or Layout() for i in self._used]

    @cached_property
    def loss(self) -> Tensor:
        """As a function of `heads`."""
        heads = dict(zip(self._used, self.heads, strict=True))
        parts = [heads.get(i, tensor).clone() for i, tensor in enumerate(tensors(self.result))]
        return self._loss(self.size, parts)

    def losses(self, size: int) -> Tensor:
        """(examples, 2): the loss of each one's part of about `size`, and 1 where a part begins."""
        table = self.chunks.snapshot.theta.new_zeros(self.size, 2)
        pairs = list(zip(self.chunks.survey.layouts, tensors(self.result), strict=True))
        ends = [0, *range(size, self.size - size + 1, size), self.size]
        for rows in map(slice, ends, ends[1:]):
            own = [at.join(at.split(t, self.size)[rows]).clone() if at else t for at, t in pairs]
            table[rows, 0] = self._loss(rows.stop - rows.start, own).detach()
            table[rows.start, 1] = 1
        return table

    def _loss(self, size: int, parts: list[Tensor]) -> Tensor:
        return self.chunks.scale(size) * self.chunks.snapshot.loss(
            *with_tensors(self.result, parts)
        )


def scan(
    chunks: Chunks, examples: Examples, first: int, visit: Callable[[Outputs], Tensor], width: int
) -> Tensor:
    """Stack `visit`'s (size, width) results for the examples from `first` on, in forward passes.

    `chunks` are those of other examples of this kind, which may be regrouped.
    """
    snapshot, survey = chunks.snapshot, chunks.survey
    run = merge(examples.batches)[0].take(slice(first, None))
    cutter = Cutter(snapshot, survey, examples, chunks.memory, Ranks.of(chunks.ranks > 1))
    if survey.divisible:
        parts = run.cut(cutter.pieces(run))
    else:
        parts = side_by_side(run.split(chunks.batch_size), cutter.pieces)
    table = snapshot.theta.new_zeros(run.size, width)
    each = math.ceil(len(parts) / chunks.ranks)
    mine = range(chunks.rank * each, min((chunks.rank + 1) * each, len(parts)))
    start = end = sum(part.size for part in parts[: mine.start])
    waiting = []
    for index in mine:
        waiting.append(_predict(chunks, parts[index], first + end))
        end += parts[index].size
        full = len(waiting) * sum(tensor.nbytes for tensor in tensors(waiting[0])) > JOINED_BYTES
        if full or index == mine[-1]:
            sizes = [part.size for part in parts[index + 1 - len(waiting) : index + 1]]
            table[start:end] = visit(Outputs(chunks, _joined(chunks, waiting, sizes), end - start))
            waiting, start = [], end
    return chunks.reduce(table)


def _predict(chunks: Chunks, batch: Batch, draw: int) -> Any:
    snapshot, survey = chunks.snapshot, chunks.survey
    data = snapshot.place((batch.copy() if survey.changes_input else batch).data)
    if survey.noisy:
        seed_noise(snapshot.first_draw + draw, snapshot.device)
    # Code may ask whether gradients are on, to tell training from evaluation.
    weights = chunks.weights if survey.differentiates else [w.detach() for w in chunks.weights]
    with (
        torch.enable_grad(),
        snapshot.running(weights, survey.rules) as (program, mode),
        mode.grouped(batch.groups),
    ):
        result = program.predict(data)
    return with_tensors(result, [tensor.detach() for tensor in tensors(result)])


def _joined(chunks: Chunks, results: list[Any], sizes: list[int]) -> Any:
    if len(results) == 1:
        return results[0]
    columns = zip(chunks.survey.layouts, zip(*map(tensors, results), strict=True), strict=True)
    parts = [
        at.join(torch.cat(list(map(at.split, column, sizes)))) if at else column[0]
        for at, column in columns
    ]
    return with_tensors(results[0], parts)
