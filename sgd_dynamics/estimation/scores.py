"""How much each example is likely to add to the curvature and the noise, from its outputs alone.

With Λ the loss's curvature in the outputs and r its slope, an example's Fisher matrix is about as
large as tr Λ, and its squared gradient as ‖r‖². A poor score costs precision, and biases nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.objective.autograd import or_zeros, pull
from sgd_dynamics.objective.chunking.likelihood import class_axis
from sgd_dynamics.objective.chunking.outputs import Outputs

FEW_CLASSES = 16


class Scores(NamedTuple):
    """Each is (n,). Examples of one `kind` tend to bend the loss in the same way."""

    curvature: Tensor
    noise: Tensor
    kind: Tensor
    positions: Tensor  # the predictions that an example asks for, such as its tokens


def score(outputs: Outputs) -> Tensor:
    """`Scores` as columns: exact for cross-entropy, and for losses with a term for each output."""
    heads, n = outputs.heads, outputs.size
    slopes = or_zeros(pull([outputs.loss], [torch.ones_like(outputs.loss)], heads, True), heads)
    curvature, noise = (heads[0].new_zeros(n) for _ in range(2))
    kind, positions = torch.zeros_like(noise), 1
    for head, slope, layout in zip(heads, slopes, outputs.head_layouts, strict=True):
        residual, axis = slope.detach(), _softmax_axis(head, slope, layout.axis)
        if axis is None:
            (diagonal,) = or_zeros(pull([slope], [torch.ones_like(slope)], [head]), [head])
        else:
            p = head.detach().softmax(axis)
            residual = residual - p * residual.sum(axis, keepdim=True)
            # A position that the loss ignores has no slope. The 1/n is that of a mean.
            diagonal = p * (1 - p) * (residual != 0).any(axis, keepdim=True) / n
            if (count := head.numel() // (n * head.shape[axis])) > 1:
                # Like positions move the same weights, so their gradients add up.
                rows = layout.split(residual, n).movedim(axis + 1, 1).flatten(2)
                noise += rows.sum(2).square().sum(1)
                positions = max(positions, count)
        residual = layout.split(residual, n).reshape(n, -1)
        curvature += layout.split(diagonal, n).reshape(n, -1).abs().sum(1)
        noise += residual.square().sum(1)
        if len(heads) == 1 and positions == 1 and residual.shape[1] <= FEW_CLASSES:
            # Under cross-entropy: the label, and then its strongest rival.
            kind = residual.argmin(1) * FEW_CLASSES + residual.argmax(1)
    columns = (n * curvature, n**2 * noise, kind.to(noise), torch.full_like(noise, positions))
    return torch.stack(columns, dim=1).nan_to_num(0, 0, 0)


def _softmax_axis(head: Tensor, slope: Tensor, examples: int) -> int | None:
    """A softmax ignores a shift of all its logits, so their slopes sum to zero."""
    for axis in (head.dim() - 1, 1) if head.dim() > 1 else ():
        differs = axis != examples and head.shape[axis] > 1
        if differs and slope.sum(axis).abs().sum() < 1e-2 * slope.abs().sum():
            return axis
    return class_axis(head)
