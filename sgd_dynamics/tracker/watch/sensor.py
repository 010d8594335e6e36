"""Reads each step's gradient norm, clipping and loss, and never waits for the device."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics import torch_private
from sgd_dynamics.tracker.frames import running_loss, stepping_scaler

RETRY = 64  # Steps between searches for another sentinel, while backward reaches none.


class Raw(NamedTuple):
    """One step's numbers, as 0-d tensors on the device or as floats. NaN is unknown.

    `norm` is that of the gradient that the optimizers got. `left` and `used` are the sentinel's,
    as backward left it and as the optimizer got it. `loss` is the mean over the backward passes.
    It and `left` are `scale` times too large. `told` is a loss that the loop handed over.
    """

    norm: Any
    left: Any
    used: Any
    loss: Any
    scale: Any
    told: Any
    lr: Any


class Sensor:
    """One hook on one small weight, the sentinel, sees each backward pass and its loss.

    Clipping shrinks all gradients alike, so the sentinel's tells by how much. Where gradients are
    `reduced` over ranks, it is read only once backward has ended.
    """

    def __init__(self, weights: Sequence[Tensor], candidates: list[Tensor], reduced: bool) -> None:
        self._weights, self._reduced = list(weights), reduced
        self._thread = threading.get_ident()
        self._handle: Any = None
        self._scaler: Any = None
        self._steps = self._misses = 0
        self._clear()
        self._sentinel = self._weights[0]
        self._choose(candidates)

    def _clear(self) -> None:
        self._norm: Any = None
        self._left: Tensor | None = None
        self._used: Tensor | None = None
        self._scale: Tensor | None = None
        self._gradient: Tensor | None = None
        self._losses: list[Tensor] = []
        self._told: list[Any] = []
        self._latest: Any = lambda: None

    def remove(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def tell(self, loss: Tensor | float) -> None:
        self._told.append(loss.detach().sum() if isinstance(loss, Tensor) else float(loss))

    def read(self, optimizer: Optimizer) -> None:
        """Call it when the optimizer is about to use its gradient."""
        if not self._steps:
            self._scaler = stepping_scaler()
        self._thread = threading.get_ident()
        gradients = [
            p.grad
            for group in optimizer.param_groups
            for p in group["params"]
            if p.grad is not None
        ]
        if not gradients:
            if self._norm is None and self._left is not None:  # The loop has thrown them away.
                self._norm = torch.zeros_like(self._left)
            return
        norm = unscaled_norm(optimizer, gradients)
        self._norm = norm if self._norm is None else torch.hypot(self._norm, norm)
        own = self._sentinel.grad
        if self._left is not None and any(gradient is own for gradient in reversed(gradients)):
            self._used = unscaled_norm(optimizer, [own])
        if self._scaler is not None:
            self._scale = self._scaler.scale(_constant(1.0, norm.device))

    def peek(self, lr: Tensor | float | None = None) -> Raw:
        """The present step so far."""
        device = self._sentinel.device
        nan = _constant(math.nan, device)
        return Raw(
            nan if self._norm is None else self._norm,
            nan if self._left is None else self._left,
            nan if self._used is None else self._used,
            _mean(self._losses, device) if self._losses else nan,
            _constant(1.0, device) if self._scale is None else self._scale,
            _mean(self._told, device) if self._told else nan,
            lr.reshape(()).to(device, torch.float32) if isinstance(lr, Tensor) else nan,
        )

    def take(self, lr: Tensor | float | None) -> Raw:
        """The step that has just ended."""
        raw = self.peek(lr)
        self._steps += 1
        self._misses = self._misses + 1 if self._left is None else 0
        if self._misses % RETRY == 1:  # It may be frozen, or in a branch that is not taken.
            self._choose([p for p in self._weights if p.requires_grad and p.grad is not None])
        self._clear()
        return raw

    def state_dict(self) -> dict[str, int]:
        place = next(i for i, weight in enumerate(self._weights) if weight is self._sentinel)
        return {"sentinel": place, "misses": self._misses}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._misses = state["misses"]
        self._choose([p for p in self._weights[state["sentinel"] :][:1] if p.requires_grad])

    def _choose(self, weights: list[Tensor]) -> None:
        if weights:
            self.remove()
            self._sentinel = min(reversed(weights), key=lambda p: max(p.numel(), 1024))
            hook = torch.utils.hooks.unserializable_hook(lambda weight: self._on_backward())
            self._handle = self._sentinel.register_post_accumulate_grad_hook(hook)

    def _on_backward(self) -> None:
        if self._norm is not None:  # A line search goes on after the step's gradient was read.
            return
        if self._sentinel.grad is not self._gradient:  # The passes before were cleared away.
            self._losses = []
        loss = running_loss(self._thread)
        if loss is not None and loss is not self._latest() and loss.numel() == 1:
            self._latest = weakref.ref(loss)
            self._losses.append(loss.detach().sum())
        if self._reduced:
            torch_private.after_backward(self._note_gradient)
        else:
            self._note_gradient()

    def _note_gradient(self) -> None:
        self._gradient = self._sentinel.grad
        if self._gradient is not None:
            self._left = torch_private.total_norm([self._gradient])


def unscaled_norm(optimizer: Optimizer, gradients: list[Any]) -> Tensor:
    norm = torch_private.total_norm(gradients)
    # A fused optimizer takes the gradient scaler's factor out by itself.
    scale = getattr(optimizer, "grad_scale", None)
    return norm if scale is None else norm / scale


@cache
def _constant(value: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=torch.float32, device=device)


def _mean(values: list[Any], device: torch.device) -> Tensor:
    mean = values[0] if len(values) == 1 else sum(values) / len(values)
    if isinstance(mean, Tensor):
        return mean.to(device)
    return torch.full((), mean, dtype=torch.float32, device=device)
