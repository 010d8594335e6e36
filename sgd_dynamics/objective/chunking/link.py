"""Logits for an output that holds probabilities or their logarithms, however it was computed."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.objective.autograd import or_zeros, pull

TOLERANCE = 1e-3  # in the sum of a distribution
SEARCHED_ROWS = 16


class Classes(NamedTuple):
    """Along `axis`, each of the `blocks` is one distribution."""

    axis: int
    blocks: list[slice]

    def map(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """With `function` applied to each block, whose classes it finds on the last axis."""
        rows, parts, done = tensor.movedim(self.axis, -1), [], 0
        for block in self.blocks:
            parts += [rows[..., done : block.start], function(rows[..., block])]
            done = block.stop
        return torch.cat([*parts, rows[..., done:]], -1).movedim(-1, self.axis)


def classes_of(p: Tensor, tolerance: float = TOLERANCE, search: bool = False) -> Classes | None:
    """Where `p` sums to one. With `search`, that may be so only in parts of an axis.

    A masked position has a probability or a logarithm of zero for every class, and is passed over.
    """
    for axis in dict.fromkeys((p.dim() - 1, 1)) if p.dim() > 1 else ():
        rows = p.detach().movedim(axis, -1).flatten(0, -2)
        rows = rows[(rows > 1e-30).any(1) & (rows != 1).any(1)]
        if not len(rows) or rows.shape[1] < 2:
            continue
        blocks = [slice(0, rows.shape[1])]
        if search and not _sums_to_one(rows, tolerance):
            blocks = _blocks(rows[:SEARCHED_ROWS])
        if blocks and all(_sums_to_one(rows[:, block], tolerance) for block in blocks):
            return Classes(axis, blocks)
    return None


def _sums_to_one(rows: Tensor, tolerance: float) -> bool:
    return bool((rows.sum(1) - 1).abs().max() < tolerance and rows.min() >= 0)


def _blocks(rows: Tensor) -> list[slice]:
    rows = rows.cpu().double()
    totals = torch.nn.functional.pad(rows.where(rows >= 0, 2).clamp(max=2).cumsum(1), (1, 0))
    mean = totals.mean(0)
    beyond = torch.searchsorted(mean, mean + 1).clamp(max=len(mean) - 1)
    ends = torch.stack([beyond - 1, beyond])
    errors, nearest = (totals[:, ends] - totals[:, None] - 1).abs().amax(0).min(0)
    blocks = [slice(0, 0)]
    for start in (errors < TOLERANCE).nonzero()[:, 0].tolist():
        if start >= blocks[-1].stop and (end := int(ends[nearest[start], start])) > start + 1:
            blocks.append(slice(start, end))
    return blocks[1:]


class Link:
    """`logits` of the output's shape, as a function of it, with the slope `stretch`.

    The output holds probabilities or, if `log`, their logarithms: of `classes`, and of a yes in
    the entries `binary`. Any other entry is its own logit.
    """

    def __init__(
        self, output: Tensor, log: bool, classes: Classes | None, binary: Tensor | None = None
    ) -> None:
        self._source, self._log, self._classes, self._binary = output, log, classes, binary

    @cached_property
    @torch.enable_grad()
    def logits(self) -> Tensor:
        """They are not needed where the model's own serve, so they are made on demand."""
        return self._logits(self._source)

    @cached_property
    def stretch(self) -> Tensor:
        source = [self._source]
        return or_zeros(pull([self.logits], [torch.ones_like(self.logits)], source), source)[0]

    @cached_property
    @torch.enable_grad()
    def _output(self) -> Tensor:
        return self.output(self.logits)

    def output(self, logits: Tensor) -> Tensor:
        if self._classes:
            softmax = torch.log_softmax if self._log else torch.softmax
            logits = self._classes.map(lambda block: softmax(block, -1), logits)
        if self._binary is not None:
            sigmoid = torch.nn.functional.logsigmoid if self._log else torch.sigmoid
            logits = torch.where(self._binary, sigmoid(logits), logits)
        return logits

    def pulled(self, slopes: Tensor, differentiable: bool) -> Tensor:
        """Slopes in the output as slopes in the logits. One that has saturated has none."""
        (found,) = or_zeros(pull([self._output], [slopes], [self.logits], differentiable), [slopes])
        with torch.set_grad_enabled(differentiable):
            return found.where(self.stretch != 0, 0)

    def _logits(self, output: Tensor) -> Tensor:
        tiny, eps = torch.finfo(output.dtype).tiny, torch.finfo(output.dtype).eps

        def logarithm(values: Tensor) -> Tensor:
            return values.clamp(min=-1e4) if self._log else values.clamp(min=tiny).log()

        logits = self._classes.map(logarithm, output) if self._classes else output
        if self._binary is None:
            return logits
        if self._log:
            values = output.clamp(-1e4, -(tiny**0.5))
            return torch.where(self._binary, values - values.expm1().neg().log(), logits)
        return torch.where(self._binary, output.clamp(tiny, 1 - eps / 2).logit(), logits)
