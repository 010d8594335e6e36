"""Per-example gradients of a layer's parameter, from its input and its output's gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgd_dynamics.objective.data.layout import Layout
from sgd_dynamics.objective.layers.factored_gradients import Factor, Lookup, Outer, Rows
from sgd_dynamics.objective.layers.kernels import Convolution

# From the output's gradient, its layout and the number of examples; None if the layout won't do.
Rule = Callable[[Tensor, Layout, int], Factor | None]


class Tap(NamedTuple):
    """One use of a parameter: the place in the graph just after it, and the rule of its layer."""

    parameter: Tensor
    output: GradientEdge
    rule: Rule
    via: Any  # a graph node on the way there, which nothing else may use, or None


def linear(x: Tensor, transposed: bool, g: Tensor, layout: Layout, n: int) -> Factor | None:
    if layout.axis != 0:
        return None
    factors = layout.split(g, n), layout.split(x.detach(), n)
    return Outer(*(reversed(factors) if transposed else factors))


def broadcast(
    factor: Tensor | None, shape: tuple[int, ...], g: Tensor, layout: Layout, n: int
) -> Factor | None:
    """A parameter of this shape that was added, or multiplied by `factor`."""
    shape = (1,) * (g.dim() - len(shape)) + shape
    if shape[layout.axis] != 1:
        return None
    terms = layout.split(g if factor is None else g * factor.detach(), n)
    return Rows(terms.sum_to_size(n, *shape).reshape(n, -1))


def embedding(
    rows: int, padding_idx: int | None, index: Tensor, g: Tensor, layout: Layout, n: int
) -> Factor | None:
    if layout.axis >= index.dim():
        return None
    if padding_idx is not None:
        g = g * (index != padding_idx % rows).unsqueeze(-1)
    values = layout.split(g, n).reshape(n, -1, g.shape[-1])
    return Lookup(layout.split(index, n).reshape(n, -1).long(), values, rows)


def convolution(form: Convolution, g: Tensor, layout: Layout, n: int) -> Factor | None:
    if layout.axis != 0:
        return None
    positions, (outputs, inputs) = g[:, 0].numel() // n, (len(form.w), form.w[0].numel())
    if form.groups == 1 and positions * (inputs + outputs) < inputs * outputs:
        return _on_patches(form, g, layout, n)
    if form.groups == 1 and not g.is_cpu:  # cuDNN is slow on so many groups
        return _on_patches(form, g, layout, n).compact()
    # With the examples as groups of one convolution, its weight's gradient is theirs side by side.
    x, g = (layout.split(t, n).movedim(2, -1).movedim(0, -2).flatten(-2) for t in (form.x, g))
    x, g = x.movedim(-1, 1), g.movedim(-1, 1)
    weights = g.new_empty(n * outputs, *form.w.shape[2:], form.w.shape[1]).movedim(-1, 1)
    return Rows(replace(form, w=weights, groups=n * form.groups).d_weight(x, g).reshape(n, -1))


def _on_patches(form: Convolution, g: Tensor, layout: Layout, n: int) -> Outer:
    """A convolution is a linear layer on the patches of its input."""
    patches = F.pad(form.x, [pad for pad in reversed(form.padding) for _ in range(2)])
    geometry = zip(form.w.shape[2:], form.stride, form.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, start=2):
        patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    patches = layout.split(patches, n).movedim(2, 2 + len(form.stride))
    outputs = layout.split(g, n).movedim(2, -1).reshape(n, -1, len(form.w))
    return Outer(outputs, patches.reshape(n, outputs.shape[1], -1))
