"""Batch, layer and group normalization, with a fused second derivative."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sgd_dynamics.torch_private import not_a_view


class Normalize(Function):
    """y = scale·x̂ + shift, where scale and shift are constant along `dims` or absent.

    The second derivative is written out, in a third of the passes over memory that autograd needs.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None, stats: "Standardized"
    ) -> Tensor:
        ctx.stats = stats
        ctx.save_for_backward(x, scale)
        if scale is None or shift is None:
            return stats.whole(stats.unit.clone())
        return stats.whole(stats.line(scale, shift))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        d_x, *moments = _NormalizeBackward.apply(g, x, scale, ctx.stats)
        # Autograd sums the moments over the groups, to the shapes of scale and shift.
        return (d_x, None, None, None) if scale is None else (d_x, *moments, None)


class Standardized:
    """x̂ and r over `dims`, and the sums and projections that their derivatives are made of.

    With `groups`, the first dimension is cut into that many runs, each with its own statistics.
    With `rows`, of mean 1, the statistics weigh the rows. The formulas then hold for cotangents
    that are divided by those weights, with sums that are weighted too.
    """

    def __init__(
        self, x: Tensor, dims: list[int], eps: float, groups: int = 1, rows: Tensor | None = None
    ) -> None:
        self.rows = rows
        self.groups, self.dims = groups, [dim + 1 for dim in dims] if groups > 1 else dims
        x = self.apart(x.detach())
        self.count = math.prod(x.shape[dim] for dim in self.dims)
        # Group norm on channels-last images: loops over a group's few channels do not vectorize.
        self.by_channel = len(dims) > 1 and dims[0] > 0 and x.stride(dims[0]) == 1
        centred = x.sub(self.sum(x), alpha=1 / self.count)
        self.r = (self.sum(centred * centred) / self.count + eps).rsqrt()
        self.unit = centred.mul_(self.r)
        # Nor do loops over the values of one statistic, if two operands are constant in them.
        self.fuses = not x.is_cpu or self.by_channel or all(x.stride(d) > 1 for d in self.dims)

    def apart(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.groups, -1)) if self.groups > 1 else tensor

    def whole(self, tensor: Tensor) -> Tensor:
        """The inverse of `apart` for a new tensor. As a view, it could not be changed in place."""
        if self.groups == 1:
            return tensor
        return not_a_view(tensor.flatten(0, 1))

    def sum(self, tensor: Tensor) -> Tensor:
        """Over `dims`, in a shape that broadcasts against x̂."""
        if self.rows is not None:
            tensor = tensor.sum(self.dims[1:], keepdim=True) if self.dims[1:] else tensor
            return (tensor * self.rows).sum(0, keepdim=True)
        if not self.by_channel:
            return tensor.sum(self.dims, keepdim=True)
        channels = tensor.sum(self.dims[1:], keepdim=True)
        return channels.sum(self.dims[0], keepdim=True).expand_as(channels).contiguous()

    def unweighted(self, cotangent: Tensor) -> Tensor:
        return self.apart(cotangent) if self.rows is None else cotangent / self.rows

    def weighted(self, cotangent: Tensor) -> Tensor:
        """The inverse of `unweighted`, for a new tensor."""
        return self.whole(cotangent) if self.rows is None else cotangent.mul_(self.rows)

    def moments(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """Σ g·x̂ and Σ g."""
        return self.sum(g * self.unit), self.sum(g)

    def line(self, slope: Tensor, offset: Tensor) -> Tensor:
        """slope·x̂ + offset, laid out as x is."""
        if self.fuses and not torch.is_grad_enabled():
            return torch.addcmul(offset, self.unit, slope, out=torch.empty_like(self.unit))
        return self.unit.mul(slope).add_(offset)


class _NormalizeBackward(Function):
    """g's moments, and gain·(g − mean g − x̂·mean(g·x̂)), where gain is r times the scale."""

    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, scale: Tensor | None, stats: Standardized
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(g, x, scale)
        ctx.set_materialize_grads(False)
        g = stats.unweighted(g)
        ctx.stats, ctx.moments, ctx.known = stats, stats.moments(g), None
        ctx.gain = gain = stats.r if scale is None else scale * stats.r
        fall = gain * (-1 / stats.count)
        d_x = stats.line(*(fall * moment for moment in ctx.moments)).addcmul_(g, gain)
        return stats.weighted(d_x), *(moment.clone() for moment in ctx.moments)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        g, x, scale = ctx.saved_tensors
        stats = ctx.stats
        shapes = (x, stats.r, stats.r)
        c, v_scale, v_shift = (
            torch.zeros_like(like) if tangent is None else tangent
            for tangent, like in zip(tangents, shapes, strict=True)
        )
        g, c = stats.unweighted(g), stats.apart(c)
        numbers = [*stats.moments(c), stats.sum(c * g), v_scale, v_shift]
        if torch.is_grad_enabled():  # a third derivative follows, which is linear in g
            of_c, found = _coefficients(stats, ctx.gain, stats.moments(g), numbers)
        else:  # they are linear in the numbers, and one product takes far fewer operations
            if ctx.known is None:
                basis = torch.eye(5, dtype=g.dtype, device=g.device).view(5, 5, *[1] * g.dim())
                of_c, rows = _coefficients(stats, ctx.gain, ctx.moments, basis.unbind())
                ctx.known = of_c, torch.stack(rows)
            of_c, matrix = ctx.known
            found = (matrix * torch.stack(numbers)).sum(1).unbind()
        slope, offset, of_unit, constant, of_g, d_scale = found
        d_g = stats.line(slope, offset).addcmul_(c, ctx.gain)
        d_x = stats.line(of_unit, constant).addcmul_(g, of_g).addcmul_(c, of_c)
        return stats.whole(d_g), stats.weighted(d_x), None if scale is None else d_scale, None


def _coefficients(
    stats: Standardized, gain: Tensor, g_moments: Sequence[Tensor], numbers: Sequence[Tensor]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """That of c in d_x. Then those of x̂ and 1 in d_g, those of x̂, 1 and g in d_x, and d_scale."""
    c_along, c_total, c_g, v_scale, v_shift = numbers
    g_along, g_total = (moment / stats.count for moment in g_moments)
    fall = gain * (-1 / stats.count)
    overlap = c_g - c_total * g_total - c_along * g_along
    k = fall * stats.r
    of_g, bend = k * c_along + v_scale * stats.r, k * g_along
    return bend * stats.count, (
        v_scale + fall * c_along,
        v_shift + fall * c_total,
        k * overlap - of_g * g_along - bend * c_along,
        -of_g * g_total - bend * c_total,
        of_g,
        stats.r * overlap,
    )
