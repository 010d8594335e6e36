"""Whether a subclass of a known optimizer moves the weights as its parent would have."""

import copy
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics import torch_private
from sgd_dynamics.stability import rules

TOLERANCE = 0.02


class ParentStep:
    """Compares the first real step of each such optimizer with its parent's, taken on a copy."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._untried = [one for one in optimizers if _overrides_step(one)]
        self._expected: dict[Optimizer, tuple[list[Tensor], float]] = {}

    def predict(self, optimizer: Optimizer) -> None:
        """Call it when the optimizer is about to use its gradient."""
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
        """Call it after the step. It says whether an optimizer has lost its parent's threshold."""
        lost = False
        while self._expected:
            optimizer, (expected, length) = self._expected.popitem()
            if _distance(expected, _weights(optimizer)) > TOLERANCE * length:
                rules.DISOWNED.add(optimizer)
                lost = True
            if length or optimizer in rules.DISOWNED:  # A warm-up may start from a rate of zero.
                self._untried.remove(optimizer)
        return lost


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
