"""The fast path: common layers on our kernels, with a record of where each parameter enters."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sgd_dynamics.objective.layers import gradient_rules, kernels
from sgd_dynamics.objective.layers.gradient_rules import Tap
from sgd_dynamics.objective.layers.kernels import OUTPUT, Bilinear, PiecewiseLinear
from sgd_dynamics.objective.layers.normalization import Normalize, Standardized
from sgd_dynamics.objective.layers.recurrent import unrolled
from sgd_dynamics.objective.layers.rewrites import Rewrites, per_dimension
from sgd_dynamics.torch_private import version

_SMOOTH = {F.gelu, F.silu, F.mish, F.softplus, F.elu}


class FastLayers(Rewrites):
    """`Rewrites` with the same results, and `taps` from which per-example gradients follow."""

    RULES: ClassVar[dict[Any, str]] = {
        **Rewrites.RULES,
        F.linear: "linear",
        torch.addmm: "addmm",
        **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], "convolution"),
        **dict.fromkeys([F.relu, torch.relu, Tensor.relu], "relu"),
        F.max_pool2d: "max_pool2d",
        F.avg_pool2d: "avg_pool2d",
        **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__], "add"),
        **dict.fromkeys([torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__], "multiply"),
        **dict.fromkeys([torch.autograd.grad, Tensor.backward], "differentiate"),
        Tensor.view: "view",
        Tensor.expand: "expand",
    }

    def __init__(self, stand_ins: dict[int, Tensor], *options: Any) -> None:
        super().__init__(stand_ins, *options)
        self.measured = {id(copy) for copy in stand_ins.values() if copy.requires_grad}
        self.taps: list[Tap] = []
        self._shared_lookups: dict[int, tuple[Any, ...]] = {}

    def tap(
        self, parameter: Tensor | None, output: Tensor, rule: gradient_rules.Rule, via: Any = None
    ) -> None:
        # Under no_grad a view of a weight still requires a gradient, but has no place in a graph.
        if parameter is not None and id(parameter) in self.measured and _in_graph(output):
            edge = torch.autograd.graph.get_gradient_edge(output)
            self.taps.append(Tap(parameter, edge, rule, via))

    def fall_back(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        if func in _SMOOTH and args and args[0].requires_grad and not kwargs.get("inplace"):
            options = args[1:]
            derivatives = kernels.Derivatives(lambda x: func(x, *options, **kwargs), args[0])
            return kernels.Elementwise.apply(args[0], derivatives, 0)
        return func(*args, **kwargs)

    def differentiate(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            "A model that differentiates itself needs one order more than these have."
        )

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if (
            weight.dim() != 2
            or input.layout != torch.strided
            or (bias is not None and bias.dim() != 1)
        ):
            return NotImplemented
        x = input.reshape(-1, input.shape[-1])
        y = self._dense(x, weight, bias)
        self.tap(weight, y, partial(gradient_rules.linear, x, False))
        return y if input.dim() == 2 else y.view(*input.shape[:-1], len(weight))

    def addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
        if options or input.shape != mat2.shape[1:] or mat1.layout != torch.strided:
            return NotImplemented
        y = self._dense(mat1, mat2.T, input)
        self.tap(mat2, y, partial(gradient_rules.linear, mat1, True))
        return y

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = kernels.linear(x, weight, bias)
        self.tap(bias, y, partial(gradient_rules.broadcast, None, (len(weight),)))
        return y

    def recurrent(self, func: Callable[..., Any], args: list[Any]) -> Any:
        if not torch.is_grad_enabled():
            return func(*self.with_recurrent_dropout(args))
        result = unrolled(self, func.__name__, self.with_recurrent_dropout(args))
        return super().recurrent(func, args) if result is NotImplemented else result

    def convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        rank = weight.dim() - 2
        stride, dilation = per_dimension(stride, rank), per_dimension(dilation, rank)
        if isinstance(padding, str):
            reach = [d * (size - 1) for d, size in zip(dilation, weight.shape[2:], strict=True)]
            if padding == "same" and any(total % 2 for total in reach):
                return NotImplemented
            padding = [total // 2 for total in reach] if padding == "same" else 0
        if input.dim() != weight.dim():
            return NotImplemented
        kernel = weight
        if rank == 2 and input.dtype == torch.float32 and input.is_cpu:
            input = input.contiguous(memory_format=torch.channels_last)
            kernel = weight.to(memory_format=torch.channels_last)
        padding = per_dimension(padding, rank)
        form = kernels.Convolution(
            input.detach(), kernel.detach(), stride, padding, dilation, groups
        )
        y = Bilinear.apply(input, kernel, bias, form, OUTPUT)
        self.tap(weight, y, partial(gradient_rules.convolution, form))
        self.tap(bias, y, partial(gradient_rules.broadcast, None, (len(weight), *[1] * rank)))
        return y

    def view(self, tensor: Tensor, *shape: Any, **options: Any) -> Any:
        """Our convolutions store channels last, which a model's own views do not expect."""
        if options or tensor.is_contiguous() or isinstance(shape[0], torch.dtype):
            return NotImplemented
        return tensor.reshape(*shape)

    def relu(self, input: Tensor, inplace: bool = False) -> Any:
        if not input.requires_grad:
            return NotImplemented
        with torch.no_grad():
            y = input.relu_() if inplace else input.relu()
        mask = partial(_masked, y.detach(), version(y) + inplace)
        return PiecewiseLinear.apply(input, [y], mask, mask)

    def max_pool2d(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if input.dim() != 4 or not input.is_contiguous(memory_format=torch.channels_last):
            return NotImplemented
        window = (kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
        y, index = F.max_pool2d_with_indices(input.detach(), *window)
        n, channels, height, width = input.shape
        index = _pixels(index)

        def pick(x: Tensor) -> Tensor:
            return _pixels(x).gather(1, index).mT.unflatten(2, pooled)

        def place(g: Tensor) -> Tensor:
            x = g.new_zeros(n, height * width, channels).scatter_add_(1, index, _pixels(g))
            return x.mT.unflatten(2, (height, width))

        pooled = y.shape[2:]
        return PiecewiseLinear.apply(input, [y], pick, place)

    def avg_pool2d(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        sizes = [per_dimension(size, 2) for size in (kernel_size, stride or kernel_size, padding)]
        window: list[Any] = [*sizes, ceil_mode, count_include_pad, divisor_override]
        like = input.detach()
        if like.is_cuda and any(sizes[2]):  # channels last, its gradient is wrong (pytorch#188344)
            like = like.contiguous()

        def pool(x: Tensor) -> Tensor:
            return F.avg_pool2d(x, *window)

        def spread(g: Tensor) -> Tensor:
            return torch.ops.aten.avg_pool2d_backward(g, like, *window)

        return PiecewiseLinear.apply(input, [pool(like)], pool, spread)

    def standardize(self, x: Tensor, dims: list[int], eps: float) -> Tensor:
        return Normalize.apply(x, None, None, Standardized(x, dims, eps))

    def normalize_channels(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        if weight is None or bias is None:
            return super().normalize_channels(x, weight, bias, eps)
        shape = (1, len(weight), *[1] * (x.dim() - 2))
        stats = Standardized(x, [0, *range(2, x.dim())], eps, self.groups, self.row_weights(x))
        y = Normalize.apply(x, weight.view(shape), bias.view(shape), stats)
        self.tap(weight, y, partial(gradient_rules.broadcast, stats.unit.view_as(x), shape))
        self.tap(bias, y, partial(gradient_rules.broadcast, None, shape))
        return y

    def affine(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, rest: int) -> Tensor:
        y = super().affine(x, weight, bias, rest)
        for parameter, factor in ((weight, x), (bias, None)):
            if parameter is not None:
                shape = (*parameter.shape, *[1] * rest)
                self.tap(parameter, y, partial(gradient_rules.broadcast, factor, shape))
        return y

    def expand(self, tensor: Tensor, *shape: Any, **options: Any) -> Tensor:
        """A parameter that every example receives, as a class token."""
        y = tensor.expand(*shape, **options)
        self.tap(tensor, y, partial(gradient_rules.broadcast, None, tuple(tensor.shape)))
        return y

    def add(self, input: Any, other: Any, **options: Any) -> Any:
        if not options and id(other) in self._shared_lookups and isinstance(input, Tensor):
            return self._add_shared_lookup(input, other)
        return self._broadcast(torch.add, input, other, options)

    def _add_shared_lookup(self, x: Tensor, looked_up: Tensor) -> Tensor:
        """Positions are looked up once for the whole batch, so the examples part only here."""
        _, changes, weight, index, rule = self._shared_lookups[id(looked_up)]
        y = x + looked_up
        if y.shape[1:] == looked_up.shape[1:] and version(looked_up) == changes:
            self.taps = [tap for tap in self.taps if tap.output.node is not looked_up.grad_fn]
            index = index.expand(y.shape[:-1])
            self.tap(weight, y, partial(rule, index), looked_up.grad_fn)
        return y

    def multiply(self, input: Any, other: Any, **options: Any) -> Any:
        return self._broadcast(torch.mul, input, other, options)

    def _broadcast(self, func: Callable[..., Tensor], a: Any, b: Any, options: Any) -> Any:
        """A parameter that is added to the activations, or scales them."""
        parameter, x = (a, b) if id(a) in self.measured else (b, a)
        if options or id(parameter) not in self.measured or not isinstance(x, Tensor):
            return NotImplemented
        y = func(a, b)
        factor = x.expand_as(y) if func is torch.mul else None
        self.tap(parameter, y, partial(gradient_rules.broadcast, factor, tuple(parameter.shape)))
        return y

    def embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        y = super().embedding(input, weight, padding_idx, *args, **kwargs)
        rule = partial(gradient_rules.embedding, len(weight), padding_idx)
        self.tap(weight, y, partial(rule, input))
        if input.shape[:1] == (1,):
            self._shared_lookups[id(y)] = y, version(y), weight, input, rule
        return y


def _in_graph(output: Tensor) -> bool:
    return output.requires_grad and torch.is_grad_enabled()


def _pixels(images: Tensor) -> Tensor:
    """(n, channels, height, width) as (n, pixels, channels)."""
    return images.flatten(2).mT


def _masked(output: Tensor, changes: int, cotangent: Tensor) -> Tensor:
    if version(output) > changes:
        raise RuntimeError("A ReLU's output was changed in place, so it cannot be differentiated.")
    # The kernel is ten times slower on mixed memory formats, and passes the mixture on.
    if cotangent.stride() != output.stride():
        cotangent = torch.empty_like(output).copy_(cotangent)
    return torch.ops.aten.threshold_backward(cotangent, output, 0)
