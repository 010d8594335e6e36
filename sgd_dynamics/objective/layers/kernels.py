"""Layers whose higher derivatives stay on fast kernels.

PyTorch's own second derivatives recompute constants on each call, send zeros down the graph and
use a slow convolution for weights. These functions are closed under differentiation instead.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from sgd_dynamics import torch_private

# oneDNN multiplies float32 matrices twice as fast as MKL does on AMD processors.
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
ONEDNN_MIN_WORK = 2**22


def inner_products(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a bᵀ + bias, for matrices, without a graph."""
    large = len(a) * b.numel() >= ONEDNN_MIN_WORK and min(len(a), *b.shape) > 4
    if _ONEDNN and large and a.is_cpu and a.dtype == torch.float32:
        if not (b.is_contiguous() or b.T.is_contiguous()):
            b = b.contiguous()
        return torch_private.onednn_linear(a, b, bias)
    return a @ b.T if bias is None else torch.addmm(bias, a, b.T)


class Form(Protocol):
    """The trilinear form ⟨g, layer(x, w)⟩, by its derivative in each of the slots x, w and g."""

    def d_input(self, w: Tensor, g: Tensor) -> Tensor: ...

    def d_weight(self, x: Tensor, g: Tensor) -> Tensor: ...

    def output(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor: ...


class Dense:
    def d_input(self, w: Tensor, g: Tensor) -> Tensor:
        return inner_products(g, w.T)

    def d_weight(self, x: Tensor, g: Tensor) -> Tensor:
        # The left factor is copied to be transposed, so let it be the smaller one.
        if g.shape[1] <= x.shape[1]:
            return inner_products(g.T, x.T)
        return inner_products(x.T, g.T).T.contiguous()

    def output(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return inner_products(x, w, bias)


@dataclass(frozen=True)
class Convolution:
    x: Tensor  # these two lend their shapes and memory formats to the backward kernels
    w: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups

    def d_input(self, w: Tensor, g: Tensor) -> Tensor:
        backward = torch.ops.aten.convolution_backward
        return backward(g, self.x, w, None, *self.settings(), [True, False, False])[0]

    def d_weight(self, x: Tensor, g: Tensor) -> Tensor:
        backward = torch.ops.aten.convolution_backward
        return backward(g, x, self.w, None, *self.settings(), [False, True, False])[1]

    def output(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.aten.convolution(x, w, bias, *self.settings())


INPUT, WEIGHT, OUTPUT = range(3)


class Bilinear(Function):
    """A form's derivative in one slot, given the other two in order."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, form: Form, slot: int
    ) -> Tensor:
        ctx.form, ctx.slot, ctx.biased = form, slot, bias is not None
        ctx.save_for_backward(a, b)
        if slot == OUTPUT:
            return form.output(a, b, bias)
        return form.d_input(a, b) if slot == INPUT else form.d_weight(a, b)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        slots = list(ctx.saved_tensors)
        slots.insert(ctx.slot, cotangent)
        results: list[Tensor | None] = [None] * 5
        for position, slot in enumerate(slot for slot in range(3) if slot != ctx.slot):
            if _wanted(ctx, position):
                a, b = slots[:slot] + slots[slot + 1 :]
                results[position] = Bilinear.apply(a, b, None, ctx.form, slot)
        if ctx.biased and _wanted(ctx, 2):
            results[2] = cotangent.sum([0, *range(2, cotangent.dim())])
        return tuple(results)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On a matrix x. PyTorch's own is as good, and costs less Python, unless oneDNN takes it."""
    if not x.is_cpu or len(x) * weight.numel() < ONEDNN_MIN_WORK:
        return F.linear(x, weight, bias)
    return Bilinear.apply(x, weight, bias, Dense(), OUTPUT)


def _wanted(ctx: Any, position: int) -> bool:
    """Whether this backward pass uses the derivative; `needs_input_grad` speaks of all passes."""
    node = ctx.next_functions[position][0]
    if node is None:
        return False
    is_leaf = hasattr(node, "variable")
    return is_leaf or torch_private.will_run(node)


Map = Callable[[Tensor], Tensor]


class PiecewiseLinear(Function):
    """Gives `value` the derivative of a linear map of x, whose transpose is `adjoint`.

    `value` is a list of one tensor, which keeps it out of the graph; it may be x, changed in place.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: list[Tensor], linear: Map, adjoint: Map) -> Tensor:
        ctx.maps = linear, adjoint
        if value[0] is x:
            ctx.mark_dirty(x)
        return value[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        linear, adjoint = ctx.maps
        value = adjoint(cotangent.detach())
        if torch.is_grad_enabled():
            value = PiecewiseLinear.apply(cotangent, [value], adjoint, linear)
        return value, None, None, None


class Derivatives:
    """The derivatives of an elementwise function at x, each computed once."""

    def __init__(self, function: Map, x: Tensor) -> None:
        self.function, self.x = function, x.detach()
        self.known: dict[int, Tensor] = {}

    def __getitem__(self, order: int) -> Tensor:
        if order == 0:
            return self.function(self.x)
        if order not in self.known:
            with torch.enable_grad():
                x = self.x.detach().requires_grad_()
                value = self.function(x)
                ones = torch.ones_like(value)
                for remaining in reversed(range(order)):
                    (value,) = torch.autograd.grad(value, x, ones, create_graph=remaining > 0)
            self.known[order] = value
        return self.known[order].detach()


class Elementwise(Function):
    """One of those derivatives, as a function of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, derivatives: Derivatives, order: int) -> Tensor:
        ctx.derivatives, ctx.order = derivatives, order
        ctx.save_for_backward(x)
        return derivatives[order]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        slope = Elementwise.apply(*ctx.saved_tensors, ctx.derivatives, ctx.order + 1)
        return cotangent * slope, None, None
