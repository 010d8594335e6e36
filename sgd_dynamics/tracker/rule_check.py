"""Whether the steps follow the rule from which the optimizer's threshold is derived."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics import torch_private
from sgd_dynamics.objective.data.trees import equal
from sgd_dynamics.stability import rules
from sgd_dynamics.tracker.sketches import sketch

TOLERANCE = 0.02
STEPS = 4


class RuleCheck:
    """A subclass must step as its parent does on a copy, and a state must last between steps."""

    def __init__(self, optimizers: Sequence[Optimizer], check_loop: bool) -> None:
        self._optimizers, self._steps = optimizers if check_loop else (), 0
        self._own_steps = [one for one in optimizers if _overrides_step(one)]
        self._untried = set(self._own_steps)
        self._expected: dict[Optimizer, tuple[list[Tensor], float]] = {}
        self._states: dict[Optimizer, Tensor] = {}
        self._resets: Counter[Optimizer] = Counter()

    def predict(self, optimizer: Optimizer, measured: bool) -> None:
        """Call it when the optimizer is about to use its gradient, in a step `measured` or not."""
        if measured and optimizer in self._own_steps:  # It may have a schedule of its own.
            self._untried.add(optimizer)
        if (left := self._states.pop(optimizer, None)) is not None:
            self._resets[optimizer] += not equal(left, _state(optimizer))
        if optimizer not in self._untried or not (owner := rules.rule_owner(optimizer)):
            return
        twin = owner.__new__(owner)
        twin.__setstate__(copy.deepcopy(Optimizer.__getstate__(optimizer)))
        scale = getattr(optimizer, "grad_scale", 1)  # A fused optimizer unscales by itself.
        for own, copied in zip(_weights(optimizer), _weights(twin), strict=True):
            copied.grad = None if own.grad is None else own.grad / scale
        owner.step(twin)
        self._expected[optimizer] = _weights(twin), _distance(_weights(twin), _weights(optimizer))

    def compare(self) -> bool:
        """Call it after the step. It says whether an optimizer has lost its threshold."""
        self._steps += 1
        lost = [one for one in self._optimizers if self._resets[one] == STEPS - 1]
        self._resets.subtract(lost)
        if self._steps < STEPS:
            self._states = {one: _state(one) for one in self._optimizers if rules.rule_owner(one)}
        while self._expected:
            optimizer, (expected, length) = self._expected.popitem()
            size = float(torch_private.total_norm(expected))
            rounding = torch.finfo(expected[0].dtype).eps * size  # A late step may be no longer.
            if _distance(expected, _weights(optimizer)) > TOLERANCE * length + rounding:
                lost.append(optimizer)
            if length or optimizer in lost:  # A warm-up may start from a rate of zero.
                self._untried.remove(optimizer)
        rules.DISOWNED.update({one: rules.rule_owner(one) for one in lost})
        return bool(lost)


def _state(optimizer: Optimizer) -> Tensor:
    """A sketch of what it keeps for one weight."""
    kept: dict[str, Any] = next(iter(optimizer.state.values()), {})
    parts = {key: value for key, value in kept.items() if isinstance(value, Tensor)}
    return sketch(parts) if parts else torch.empty(0, device="cpu")


def _overrides_step(optimizer: Optimizer) -> bool:
    owner, classes = rules.rule_owner(optimizer), type(optimizer).__mro__
    # PyTorch copies the inherited step into its own subclasses, such as AdamW.
    own = classes[: classes.index(owner)] if owner else ()
    return any("step" in vars(cls) and not cls.__module__.startswith("torch.") for cls in own)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    pairs = zip(first, second, strict=True)
    return float(torch_private.total_norm([a.detach() - b.detach() for a, b in pairs]))
