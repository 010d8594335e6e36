"""Whether single examples may be drawn, weighted and put into new chunks, and how they are cut."""

import math
from functools import partial
from itertools import filterfalse

import torch
from torch import Tensor

from sgd_dynamics.objective.chunking.chunks import Chunks
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.model.survey import distance, rounding
from sgd_dynamics.objective.model.trial import revealing_weights

CHECKED_EXAMPLES, CHECKED_BATCHES, MOST_BATCHES = 256, 16, 64
# Weighted statistics stand in for those of a real batch only if that is not too noisy itself.
SMALLEST_NORMALIZED_BATCH = 32


def may_regroup(chunks: Chunks, examples: Examples) -> bool:
    """Whether an example's term in the loss is the same in any batch, but for batch norm."""
    survey, runs = chunks.survey, merge(examples.batches)
    alike = len(runs) == 1 and runs[0].divisible and not examples.given
    if not (alike and examples.design_effect == 1 and chunks.separable) or survey.routes:
        return False
    if chunks.interacting:
        large = survey.interacting and chunks.batch_size >= SMALLEST_NORMALIZED_BATCH
        large = large and examples.mixed and not survey.shares_noise
        repeats = partial(_weights_repeat, chunks)
        if not (large and survey.findings.once("weighted statistics", repeats)):
            return False
    if not _always_additive(chunks):
        return False
    if chunks.is_sum:
        return not chunks.has_constant
    own, *others = _divisors(chunks, examples)
    return all(math.isclose(other, own, rel_tol=1e-3) for other in others)


def divisor_spread(chunks: Chunks, examples: Examples) -> float:
    """The relative variance of what a separable loss divides a batch by.

    It is 0 unless that is a count of tokens, say, or a sum of class weights. It is infinite if some
    batches' losses are no sums over their examples after all.
    """
    if not _always_additive(chunks):
        return math.inf
    if chunks.is_sum:
        return 0.0
    divisors = torch.tensor(_divisors(chunks, examples)[1:], device="cpu")
    return float((divisors.var(correction=0) / divisors.mean() ** 2).nan_to_num(0))


def _always_additive(chunks: Chunks) -> bool:
    """The probe may lack the rare examples for which the loss has a mean of their own."""
    return _chunk_divisors(chunks) is not None


def _chunk_divisors(chunks: Chunks) -> list[float] | None:
    """For one example, in each chunk whose loss is finite. None if one is not additive."""

    def weigh() -> list[float] | None:
        graphs = (chunks.graph(index, keep=False) for index in range(len(chunks.parts)))
        weights = [chunks.weigh(one) / one.size for one in graphs if one.loss.isfinite()]
        return None if any(map(math.isnan, weights)) else weights

    return chunks.findings.once("divisors of the chunks", weigh)


def _divisors(chunks: Chunks, examples: Examples) -> list[float]:
    """For one example: in the probe, and then in some batches."""
    return chunks.findings.once("divisors", lambda: _weigh_batches(chunks, examples.groups()))


def _weigh_batches(chunks: Chunks, batches: list[Batch]) -> list[float]:
    """The first few may lack a rare class of great weight, which then shows in the chunks."""

    def weigh(some: list[Batch]) -> list[float]:
        parts = [one.take(slice(CHECKED_EXAMPLES)) if one.divisible else one for one in some]
        return [chunks.weigh(chunks.build(part)) / part.size for part in parts]

    count = min(math.ceil(CHECKED_EXAMPLES / batches[0].size), CHECKED_BATCHES)
    weights = [chunks.weigh(chunks.probe) / chunks.probe.size, *weigh(batches[:count])]
    alike = partial(math.isclose, weights[0], rel_tol=1e-3)
    if all(map(alike, weights)) and (odd := [*filterfalse(alike, _chunk_divisors(chunks) or ())]):
        weights += weigh(batches[count:MOST_BATCHES]) + odd
    return weights


def _weights_repeat(chunks: Chunks) -> bool:
    """Whether a weight of 2 in batch norm's statistics does what a second copy would do."""
    snapshot, survey = chunks.snapshot.replaced(dropout=False), chunks.survey
    weights, probe = revealing_weights(snapshot), survey.probe

    def outputs(batch: Batch, importance: Tensor | None) -> list[Tensor]:
        with snapshot.running(weights, survey.rules) as (program, mode):
            mode.importance = importance
            found = tensors(program.predict(snapshot.place(batch.copy().data)))
        pairs = zip(survey.layouts, found, strict=True)
        return [at.split(tensor.detach(), batch.size)[: probe.size] for at, tensor in pairs if at]

    rows = torch.tensor([*range(probe.size), 0], device="cpu")
    counts = rows.bincount().to(snapshot.theta)
    try:
        pairs = zip(outputs(probe.take(rows), None), outputs(probe, counts), strict=True)
        return all(distance(a, b) <= 10 * rounding(snapshot) for a, b in pairs)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False


class DrawnChunks(Chunks):
    """The chunks of examples that were drawn singly, each with its `importance` (n,).

    They take what `parent` has learnt of the loss. Batch norm sees groups of about `group`.
    """

    def __init__(
        self, parent: Chunks, examples: Examples, importance: Tensor, group: int | None, draw: int
    ) -> None:
        self._group = group
        super().__init__(*parent.arguments(examples, draw), parent=parent)
        self.importance, self.batch_size = importance, parent.batch_size
        self._shares = [parent.scale(part.size) * part.size / self.n for part in self.parts]

    def _first_cut(self) -> list[list[Batch]]:
        (run,) = merge(self._cutter.examples.batches)
        if self._group is None and self.survey.divisible:
            return [run.cut(self._cutter.pieces(run))]
        return [run.cut(math.ceil(run.size / (self._group or self.batch_size)))]
