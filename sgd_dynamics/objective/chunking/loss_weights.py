"""Finds the weight that the user's loss gives a chunk when all the data is one batch.

A mean divides by a count of examples, of tokens or of class weights, which loss_fn does not tell.
But joining a chunk to a reference example dilutes that example's gradient by just this count.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.objective.autograd import or_zeros, pull
from sgd_dynamics.objective.data.layout import Layout
from sgd_dynamics.objective.data.trees import tensors, with_tensors
from sgd_dynamics.objective.model.snapshot import Snapshot


class NotAdditive(Exception):
    """The loss is neither a mean nor a sum of terms that each see one example."""


class Sample(NamedTuple):
    """The tensors of an (output, target) pair; those that have a layout are split by example."""

    tree: Any
    parts: list[Tensor]
    layouts: list[Layout | None]
    varying: list[int]  # positions of the outputs that the loss is differentiated by

    @classmethod
    def of(
        cls, result: Any, outputs: list[Tensor], layouts: list[Layout | None], n: int
    ) -> "Sample":
        whole = tensors(result)
        varying = [i for i, tensor in enumerate(whole) if any(tensor is out for out in outputs)]
        lengths = {tensor.shape[:1] for tensor in whole}
        if not any(layouts) and len(lengths) == 1 and lengths != {()}:
            # Outputs that are not in step with the examples, such as those of masked tokens.
            layouts, n = [Layout()] * len(whole), max(1, len(whole[0]))
        if not varying or not all(layouts[i] for i in varying):
            raise NotAdditive
        parts = [
            layout.split(tensor.detach(), n) if layout else tensor.detach()
            for tensor, layout in zip(whole, layouts, strict=True)
        ]
        return cls(
            with_tensors(result, [part.new_empty(0) for part in parts]), parts, layouts, varying
        )

    @property
    def output(self) -> Tensor:
        """The first of the varying parts, (examples, ...)."""
        return self.parts[self.varying[0]]

    def mapped(self, function: Any, *others: "Sample") -> "Sample":
        columns = zip(self.layouts, self.parts, *(other.parts for other in others), strict=True)
        parts = [function(*peers) if layout else peers[-1] for layout, *peers in columns]
        return self._replace(parts=parts)

    def scrambled(self) -> "Sample":
        """With outputs at which no usual loss is flat or undefined."""
        generator = torch.Generator(self.output.device).manual_seed(0)
        parts = list(self.parts)
        for i in self.varying:
            parts[i] = torch.empty_like(parts[i]).uniform_(0.25, 0.75, generator=generator)
        return self._replace(parts=parts)

    def repeated(self, times: int) -> "Sample":
        return self.mapped(lambda part: part.repeat_interleave(times, dim=0))

    def evaluate(self, snapshot: Snapshot) -> tuple[float, list[Tensor]]:
        """The loss, and its slopes in the varying parts."""
        parts = [p.detach().requires_grad_(i in self.varying) for i, p in enumerate(self.parts)]
        pairs = zip(parts, self.layouts, strict=True)
        whole = [layout.join(part).clone() if layout else part for part, layout in pairs]
        try:
            loss = snapshot.loss(*with_tensors(self.tree, whole))
        except (RuntimeError, ValueError, IndexError, AttributeError, KeyError, TypeError) as error:
            raise NotAdditive from error
        inputs = [parts[i] for i in self.varying]
        return float(loss.detach()), or_zeros(pull([loss], [torch.ones_like(loss)], inputs), inputs)


class Scale:
    """Weighs chunks against one entry of one example's gradient."""

    @classmethod
    def find(cls, snapshot: Snapshot, sample: Sample) -> "Scale | None":
        """None if the loss ignores every example of the sample."""
        # The gradient of an example that is fitted well is mostly rounding error.
        for trial in (sample.scrambled(), sample):
            slopes = trial.evaluate(snapshot)[1][0]
            if slopes.isfinite().all() and slopes.numel() and slopes.abs().max() > 1e-20:
                example = int(slopes.abs().flatten(1).amax(1).argmax())
                reference = trial.mapped(lambda part, z=example: part[z : z + 1].clone())
                return cls(snapshot, reference)
        return None

    def __init__(self, snapshot: Snapshot, reference: Sample) -> None:
        self.snapshot, self.reference = snapshot, reference
        self.tolerance = 1e-9 if snapshot.dtype == torch.float64 else 1e-4
        # Never one example alone, whose axis a squeeze() in the loss would remove.
        (two, slopes), (four, halved) = (reference.repeated(n).evaluate(snapshot) for n in (2, 4))
        first = slopes[0][:1]
        self.entry = tuple(map(int, torch.unravel_index(first.abs().argmax(), first.shape)))
        self.is_sum = self._close(halved[0][:1], first)
        if not (self.is_sum or self._close(halved[0][:1], first / 2)):
            raise NotAdditive
        # What a sum holds beyond its examples' terms, such as a penalty.
        constant = 2 * two - four if self.is_sum else 0.0
        self.constant = constant if abs(constant) > self.tolerance * abs(four) / 16 else 0.0

    def weight(self, sample: Sample) -> float:
        """Under a mean, the chunk's divisor in a fixed unit; 1 under a sum; 0 if it is ignored."""
        # Enough copies to move a statistic of the batch, if the loss uses one.
        copies = max(2, len(sample.output) // 4)
        reference = self._fitted(sample).repeated(copies)
        both = reference.mapped(lambda a, b: torch.cat([a, b]), sample)
        (first, alone), (second, apart), (mixed, joint) = (
            each.evaluate(self.snapshot) for each in (reference, sample, both)
        )
        pure, diluted = (float(slopes[0][self._entry_in(slopes[0])]) for slopes in (alone, joint))
        if not abs(pure * diluted) > 0:
            raise NotAdditive
        share = 1.0 if self.is_sum else 1 - diluted / pure
        if abs(share) < self.tolerance and not any(slopes[copies:].any() for slopes in joint):
            return 0.0
        expected = share * second + (first - self.constant if self.is_sum else (1 - share) * first)
        rounding = 32 * torch.finfo(self.snapshot.dtype).eps * abs(diluted)
        pairs = zip(joint, apart, strict=True)
        if abs(mixed - expected) > self.tolerance * (abs(first) + abs(second)) or not all(
            self._close(together[copies:], share * own, rounding) for together, own in pairs
        ):
            raise NotAdditive
        return 1.0 if self.is_sum else abs(1 / diluted - 1 / pure)

    def same_by_batch(self, sample: Sample, batches: int) -> bool:
        """Whether the sample's loss is the mean, or the sum, of the losses of that many batches.

        A divisor that differs in any one batch moves every slope, so a few batches show it.
        """
        rows, (_, joint) = len(sample.output), sample.evaluate(self.snapshot)
        size, times = rows // batches, 1 if self.is_sum else batches
        for start in sorted({0, batches // 3, 2 * batches // 3, batches - 1}):
            batch = slice(start * size, (start + 1) * size)
            _, own = sample.mapped(lambda part, batch=batch: part[batch]).evaluate(self.snapshot)
            if not all(self._close(times * a[batch], b) for a, b in zip(joint, own, strict=True)):
                return False
        return True

    def _fitted(self, sample: Sample) -> Sample:
        """The reference at the sample's lengths, moved so that its entry stays in view."""
        first, target = self.reference.output, sample.output
        moves = {
            (old, new): index - moved
            for old, new, index, moved in zip(
                first.shape, target.shape, self.entry, self._entry_in(target), strict=True
            )
        }

        def fit(part: Tensor, like: Tensor) -> Tensor:
            for axis in range(1, part.dim()):
                old, new = part.shape[axis], like.shape[axis]
                if old != new:
                    index = torch.arange(new, device=part.device) + moves.get((old, new), 0)
                    part = part.index_select(axis, index % old)
            return part

        return self.reference.mapped(fit, sample)

    def _entry_in(self, tensor: Tensor) -> tuple[int, ...]:
        """Where the entry lies at other lengths: in front, where a shifted label follows it."""
        sizes = zip(self.entry[1:], self.reference.output.shape[1:], tensor.shape[1:], strict=True)
        return (0, *(index if old == new else 0 for index, old, new in sizes))

    def _close(self, a: Tensor, b: Tensor, rounding: float = 0.0) -> bool:
        """Outputs that are not finite prove nothing."""
        return not (a - b).abs().max() > self.tolerance * b.abs().max() + rounding
