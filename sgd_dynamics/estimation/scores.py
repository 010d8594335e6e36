"""How much each example is likely to add to the curvature and the noise, without a gradient.

With Λ the loss's curvature in the outputs and r its slope, an example's Fisher matrix is about as
large as tr Λ, and its squared gradient as ‖r‖². Both also grow with the square of an input that is
far larger than the rest. A poor score costs precision, and biases nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.objective.autograd import or_zeros, pull, slopes_of
from sgd_dynamics.objective.chunking.link import TOLERANCE, classes_of
from sgd_dynamics.objective.chunking.outputs import Outputs
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.outliers import row_norms
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.statistics import on_host

FEW_CLASSES = 16
USUAL_SQUARE = 3.0  # An input's squared norm counts from so many times the median.


class Scores(NamedTuple):
    """Each is (n,). Examples of one `kind` tend to bend the loss in the same way."""

    curvature: Tensor
    noise: Tensor
    kind: Tensor
    positions: Tensor  # the predictions that an example asks for, such as its tokens

    def for_inputs(self, run: Batch) -> "Scores":
        """The widest tensor of real numbers is taken for the input."""
        real = (t for t in tensors(run.data) if t.is_floating_point() and t.layout == torch.strided)
        if (inputs := max(real, key=Tensor.numel, default=None)) is None or not run.divisible:
            return self
        squares = on_host(row_norms(inputs)).square().nan_to_num(0, 0)
        factors = (squares / (USUAL_SQUARE * squares[squares > 0].median())).nan_to_num(0).clamp(1)

        def scaled(scores: Tensor) -> Tensor:
            """Half is left as it is, since a model may normalize its inputs."""
            grown = scores * factors
            return (scores + grown * (scores.sum() / grown.sum()).nan_to_num(0)) / 2

        return self._replace(curvature=scaled(self.curvature), noise=scaled(self.noise))


def score(outputs: Outputs) -> Tensor:
    """`Scores` as columns: exact for cross-entropy, and for losses with a term for each output."""
    heads, n = outputs.heads, outputs.size
    slopes = slopes_of(outputs.loss, heads)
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
    classes = classes_of(head.exp()) if head.numel() and head.max() <= TOLERANCE else None
    return classes.axis if classes else None
