"""Runs a model as measurements define it: one precision, and derivatives of any order."""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sgd_dynamics import torch_private
from sgd_dynamics.linalg.precision import switched

DROPOUTS = {
    "dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout",
    "feature_dropout", "feature_alpha_dropout",
}  # fmt: skip
KINKS = {
    "abs", "amax", "amin", "clamp", "clamp_max", "clamp_min", "clip", "hardsigmoid", "hardswish",
    "hardtanh", "l1_loss", "leaky_relu", "max", "maximum", "min", "minimum", "multi_margin_loss",
    "prelu", "relu", "relu6", "rnn_relu", "rrelu", "selu", "threshold",
    *(f"{kind}max_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)),
}  # fmt: skip
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
# The functions that turn logits into probabilities.
LINKS = {"log_softmax", "softmax", "sigmoid", "log_sigmoid"}

# A mode sees this function as one call. The copy skips that hand-over, so the mode sees inside.
_attention_layer = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class Rewrites(TorchFunctionMode):
    """Replaces a torch function by the method that `RULES` names for it.

    A rule has the function's signature, and returns NotImplemented to leave a call as it is.
    `stand_ins` maps the id of a live parameter to its copy, for code that holds on to one.
    With `promote`, tensors of lower precision are raised to that dtype.
    Dropout is off unless `dropout` is set.
    """

    RULES: ClassVar[dict[Any, str]] = {
        F.batch_norm: "batch_norm",
        F.instance_norm: "instance_norm",
        F.group_norm: "group_norm",
        F.layer_norm: "layer_norm",
        **dict.fromkeys(_TRANSPOSED.values(), "transposed_convolution"),
        F.embedding: "embedding",
        F.hardsigmoid: "hard_sigmoid",
        torch.view_as_complex: "as_complex",
        **dict.fromkeys((torch.logcumsumexp, Tensor.logcumsumexp), "running_logsumexp"),
        F.multi_head_attention_forward: "attention_layer",
        F.scaled_dot_product_attention: "attention",
        torch_private.fused_weight_norm(): "weight_norm",
    }

    def __init__(
        self, stand_ins: dict[int, Tensor], promote: torch.dtype | None, dropout: bool
    ) -> None:
        super().__init__()
        self.stand_ins, self.promote, self.dropout = stand_ins, promote, dropout
        self.has_dropout = False  # whether the model asked for any
        self.dropped: list[int] = []  # the size of each tensor that it was asked for
        self.gradients = 0  # how often the code itself differentiated
        self.kinks: set[str] = set()
        self.logits: dict[Any, Tensor] = {}  # by the graph node of the link applied to them
        self.batch_statistics = self.recurs = False
        self.importance: Tensor | None = None  # each example's weight in batch norm's statistics
        self.groups = 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "__get__":
            return func(self._stand_in(args[0], False), *args[1:])
        self.gradients += func is torch.autograd.grad
        if name in DROPOUTS and args and _dropout_rate(args, kwargs):
            self.dropped.append(args[0].numel())
        if name in DROPOUTS and not self.drops(_dropout_rate(args, kwargs)):
            x = self._stand_in(args[0] if args else kwargs["input"], False)
            aliased = (
                name.endswith("_") or kwargs.get("inplace") or not kwargs.get("training", True)
            )
            return x if aliased else x.clone()
        in_place = name.startswith(("__i", "__set")) or (name[-1:] == "_" and name[-2:] != "__")
        args = [self._stand_in(arg, not in_place and name != "view") for arg in args]
        kwargs = {key: self._stand_in(arg, key != "out") for key, arg in kwargs.items()}
        if self.promote is not None and name in ("float", "half", "bfloat16"):
            return args[0].to(self.promote)
        with _without_autocast():
            result = NotImplemented
            if func in self.RULES:
                result = getattr(self, self.RULES[func])(*args, **kwargs)
            elif name in RECURRENT:
                result, self.recurs = self.recurrent(func, args), True
            if result is NotImplemented:
                result = self.fall_back(func, args, kwargs)
        if name.rstrip("_") in KINKS and args and getattr(args[0], "requires_grad", False):
            self.kinks.add(name.rstrip("_"))
        elif name in LINKS and args and result.grad_fn is not None:
            self.logits[result.grad_fn] = args[0]
        return result

    def drops(self, rate: float) -> float:
        """The rate of dropout to use where the model asks for this one."""
        self.has_dropout |= rate > 0
        return rate if self.dropout else 0.0

    @contextmanager
    def grouped(self, groups: int) -> Iterator[None]:
        """Batch norm takes statistics apart for this many equal runs of its first dimension."""
        self.groups = groups
        yield
        self.groups = 1

    def fall_back(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _stand_in(self, arg: Any, may_copy: bool) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(self._stand_in(item, may_copy) for item in arg)
        if isinstance(arg, torch.dtype) and may_copy and self.promote is not None:
            lower = arg.is_floating_point and arg.itemsize < self.promote.itemsize
            return self.promote if lower else arg
        if not isinstance(arg, Tensor):
            return arg
        arg = self.stand_ins.get(id(arg), arg)
        lower = self.promote is not None and arg.dtype.itemsize < self.promote.itemsize
        return arg.to(self.promote) if may_copy and lower and arg.is_floating_point() else arg

    def standardize(self, x: Tensor, dims: list[int], eps: float) -> Tensor:
        """In plain operations, since the fused normalizations lack a third derivative."""
        return _standardized(x, lambda values: values.mean(dims, keepdim=True), eps)

    def row_weights(self, x: Tensor) -> Tensor | None:
        """The importance of x's rows, with mean 1 and in a shape that broadcasts against x."""
        if self.importance is None:
            return None
        rows = self.importance.repeat_interleave(len(x) // len(self.importance))
        return (rows / rows.mean()).view(-1, *[1] * (x.dim() - 1))

    def affine(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, rest: int) -> Tensor:
        """weight·x + bias, where `rest` dimensions of x follow those of the parameters."""
        scale, shift = (
            None if p is None else p.view(*p.shape, *[1] * rest) for p in (weight, bias)
        )
        x = x.clone() if scale is None else x * scale
        return x if shift is None else x + shift

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training:
            self.batch_statistics = True
            return self.normalize_channels(input, weight, bias, eps)
        r, rest = (running_var + eps).rsqrt(), input.dim() - 2
        unit = Rewrites.affine(self, input, r, -running_mean * r, rest)
        return self.affine(unit, weight, bias, rest)

    def normalize_channels(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        if (rows := self.row_weights(x)) is not None:
            dims = [0, *range(2, x.dim())]
            unit = _standardized(x, lambda values: (rows * values).mean(dims, keepdim=True), eps)
        else:
            grouped = x.unflatten(0, (self.groups, -1))
            unit = self.standardize(grouped, [1, *range(3, grouped.dim())], eps).flatten(0, 1)
        return self.affine(unit, weight, bias, x.dim() - 2)

    def instance_norm(
        self,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if use_input_stats:
            return self.group_norm(input, input.shape[1], weight, bias, eps)
        return self.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)

    def group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        grouped = input.unflatten(1, (num_groups, -1))
        unit = self.standardize(grouped, list(range(2, grouped.dim())), eps)
        return self.affine(unit.flatten(1, 2), weight, bias, input.dim() - 2)

    def layer_norm(
        self,
        input: Tensor,
        normalized_shape: list[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        unit = self.standardize(input.contiguous(), list(range(-len(normalized_shape), 0)), eps)
        return self.affine(unit, weight, bias, 0)

    def embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        """With dense gradients, and without the in-place change that `max_norm` makes."""
        if scale_grad_by_freq:
            raise ValueError(
                "An embedding with scale_grad_by_freq=True follows no loss's gradient, so it has "
                "no curvature to measure. Turn that option off."
            )
        if max_norm is not None:
            weight = weight + (weight.renorm(norm_type, 0, max_norm) - weight).detach()
        return F.embedding(input, weight, padding_idx)

    def transposed_convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        """Cropped from the whole result, since `output_padding` rules out a third derivative."""
        rank = weight.dim() - 2
        sides = list(
            zip(*(per_dimension(one, rank) for one in (padding, output_padding)), strict=True)
        )
        if not any(extra for _, extra in sides):
            return NotImplemented
        whole = _TRANSPOSED[rank](input, weight, None, stride, 0, 0, groups, dilation)
        y = F.pad(whole, [edge for cut, extra in reversed(sides) for edge in (-cut, extra - cut)])
        return y if bias is None else y + bias.view(-1, *[1] * rank)

    def hard_sigmoid(self, input: Tensor, inplace: bool = False) -> Tensor:
        result = F.relu6(input + 3) / 6
        return input.copy_(result) if inplace else result

    def running_logsumexp(self, input: Tensor, dim: int) -> Tensor:
        """PyTorch's own has no second derivative where the loss ignores an entry."""
        x, reach = input.movedim(dim, 0), 1
        while x.dim() and reach < len(x):
            x = torch.cat([x[:reach], torch.stack([x[reach:], x[:-reach]]).logsumexp(0)])
            reach *= 2
        return x.movedim(0, dim).contiguous()

    def as_complex(self, input: Tensor) -> Tensor:
        """A view needs pairs at even places, which the parts of a flat vector do not have."""
        return torch.complex(*input.unbind(-1))

    def recurrent(self, func: Callable[..., Any], args: list[Any]) -> Any:
        return unfused(func, self.with_recurrent_dropout(args))

    def with_recurrent_dropout(self, args: list[Any]) -> list[Any]:
        at = _rate_place(args)
        return [*args[:at], self.drops(recurrent_dropout(args)), *args[at + 1 :]]

    def weight_norm(self, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
        return v * (g / torch.norm_except_dim(v, 2, dim))

    def attention_layer(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return _attention_layer(*args, **kwargs)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            attend = F.scaled_dot_product_attention
            return attend(query, key, value, attn_mask, self.drops(dropout_p), is_causal, **options)


def per_dimension(value: Any, rank: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (rank // len(values))


def recurrent_dropout(args: Sequence[Any]) -> float:
    """From the arguments of one of `RECURRENT`. The training flag follows the rate."""
    return args[_rate_place(args)] * args[_rate_place(args) + 1]


def _rate_place(args: Sequence[Any]) -> int:
    return 5 if isinstance(args[3], bool) else 6  # a packed sequence has one argument more


def _dropout_rate(args: Any, kwargs: dict[str, Any]) -> float:
    """F's functions pass their options by name, and torch's may pass them by position."""
    given = {**dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
    return float(given["p"]) * given.get("training", given.get("train", True))


@contextmanager
def _autocast_off(device_types: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in device_types:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _without_autocast() -> AbstractContextManager[None]:
    """The model's own code may have turned it on."""
    enabled = [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]
    return _autocast_off(enabled) if enabled else nullcontext()


def _standardized(x: Tensor, mean: Callable[[Tensor], Tensor], eps: float) -> Tensor:
    centred = x - mean(x)
    return centred * (mean(centred * centred) + eps).rsqrt()


def unfused(func: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Without the fused kernels, which have no second derivative."""
    backends = torch.backends.cudnn, torch.backends.mkldnn
    with switched((backend, "enabled", False) for backend in backends):
        return func(*args)
