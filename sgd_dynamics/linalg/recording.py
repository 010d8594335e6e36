"""The tensor operations behind one product, as a list that runs without autograd or the model."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.torch_private import DispatchMode

# Besides views and pointwise operations. None of them makes the host wait for the device.
_PLAIN = {
    "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "_foreach_add", "_log_softmax",
    "_log_softmax_backward_data", "_prelu_kernel", "_prelu_kernel_backward", "_safe_softmax",
    "_softmax", "_softmax_backward_data", "_to_copy", "_unsafe_view",
    "adaptive_max_pool2d_backward", "addmm", "addmv", "arange", "avg_pool2d", "avg_pool2d_backward",
    "avg_pool3d", "avg_pool3d_backward", "baddbmm", "binary_cross_entropy_backward", "bmm", "cat",
    "col2im", "constant_pad_nd", "convolution", "convolution_backward", "copy", "cumsum", "dot",
    "elu", "elu_backward", "embedding", "embedding_dense_backward", "empty", "empty_like",
    "empty_strided", "eye", "fill", "flip", "full", "full_like", "gather", "hardswish",
    "hardswish_backward", "hardtanh", "hardtanh_backward", "im2col", "index_add", "index_select",
    "leaky_relu", "leaky_relu_backward", "linalg_vector_norm", "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward", "mean", "mm", "mse_loss", "mse_loss_backward", "mv",
    "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros", "nll_loss2d_backward",
    "nll_loss2d_forward", "nll_loss_backward", "nll_loss_forward", "ones", "ones_like",
    "reflection_pad2d", "reflection_pad2d_backward", "repeat", "roll", "scalar_tensor", "scatter",
    "scatter_add", "select_backward", "slice_backward", "softplus", "softplus_backward", "squeeze",
    "stack", "sum", "transpose", "tril", "triu", "unfold_backward", "unsqueeze",
    "upsample_nearest2d", "upsample_nearest2d_backward", "zero", "zeros", "zeros_like",
}  # fmt: skip
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
_ARITHMETIC = {"add", "sub", "mul", "div"}  # these read a number on the host without a copy


class _Slot(int):
    """Stands for a tensor that an earlier step made. Slot 0 is the argument."""


class _Step(NamedTuple):
    operation: Any
    args: list[Any]
    kwargs: dict[str, Any]
    made: list[int]


class Recording(DispatchMode):
    """Calls `function(argument)` for its `result`, and can then repeat that on another argument.

    Tensors that the function did not make are kept as constants. `obstacle` names an operation
    that may depend on more than its inputs on this device, and then nothing can be repeated.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], argument: Tensor) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.obstacle: str | None = None
        self._device = argument.device
        # Weakly, so that the tensors are freed as usual; another may then take the same id.
        self._slots = {id(argument): (weakref.ref(argument), _Slot(0))}
        self._last_uses = [0]
        with self:
            self.result = function(argument)
        self._output = self._noted(self.result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.obstacle is None:
            self._record(func, args, kwargs, list(_tensors([result])))
        return result

    def _record(self, operation: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        everything = [*_tensors(args), *_tensors(kwargs.values()), *results]
        elsewhere = [tensor for tensor in everything if tensor.device != self._device]
        if len(elsewhere) == len(everything):  # the host's own work, whose results are constants
            return
        numbers = _name(operation) in _ARITHMETIC and not any(map(Tensor.dim, elsewhere))
        if not _is_plain(operation) or (elsewhere and not numbers):
            self.obstacle = str(operation)
        inputs, options = self._noted(args), {key: self._noted(arg) for key, arg in kwargs.items()}
        made = [self._new_slot(tensor) for tensor in results]
        self.steps.append(_Step(operation, inputs, options, made))

    def _noted(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._noted(item) for item in arg]
        if not isinstance(arg, Tensor):
            return arg
        made, slot = self._slots.get(id(arg), (None, 0))
        if made is None or made() is not arg:
            return arg
        self._last_uses[slot] = len(self.steps)
        return slot

    def _new_slot(self, tensor: Tensor) -> int:
        slot = _Slot(len(self._last_uses))
        self._slots[id(tensor)] = weakref.ref(tensor), slot
        self._last_uses.append(len(self.steps))
        return slot

    def run(self, argument: Tensor) -> Tensor:
        """Each tensor is freed after its last use."""
        assert self.obstacle is None
        values: dict[int, Tensor] = {0: argument}
        expiring: list[list[int]] = [[] for _ in range(len(self.steps) + 1)]
        for slot, last in enumerate(self._last_uses):
            expiring[last].append(slot)
        with torch.no_grad():
            for (operation, args, kwargs, made), expired in zip(self.steps, expiring, strict=False):
                options = {key: _filled(arg, values) for key, arg in kwargs.items()}
                results = _tensors([operation(*_filled(args, values), **options)])
                values.update(zip(made, results, strict=True))
                for slot in expired:
                    del values[slot]
        return _filled(self._output, values)


def _filled(arg: Any, values: dict[int, Tensor]) -> Any:
    if type(arg) is _Slot:
        return values[arg]
    return [_filled(item, values) for item in arg] if type(arg) is list else arg


def _tensors(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)


def _name(operation: Any) -> str:
    return operation.overloadpacket.__name__.removesuffix("_")


@cache
def _is_plain(operation: Any) -> bool:
    if _name(operation) == "masked_fill":  # a value that is a tensor is read by the host
        return str(operation).endswith("Scalar")
    if _name(operation) == "lift_fresh":  # torch.tensor() fills it unseen, so it cannot be remade
        return False
    known = _name(operation) in _PLAIN or operation.is_view or torch.Tag.pointwise in operation.tags
    return operation.namespace == "aten" and known and not _UNREPEATABLE & set(operation.tags)
