"""Each optimizer as a preconditioner and a threshold."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Muon, Optimizer, RMSprop

from sgd_dynamics.stability import muon


@dataclass(frozen=True)
class Limit:
    """A parameter is stable while P^(−1/2)(H + wI)P^(−1/2) has no eigenvalue above 2·gain/lr.

    `gain` is 1 for SGD. `preconditioner` is P's diagonal in the parameter's shape (None: the
    identity); an infinite entry leaves that coordinate out. `weight_decay` is the coupled w.
    A P that is not diagonal is given as `operator`, the linear function v ↦ P⁻¹v on tensors of the
    parameter's shape; it need not be symmetric, and sharpness is then the top real eigenvalue of
    P⁻¹(H + wI). `momentum`, `dampening` and `nesterov` are for SGD alone: leave `momentum` None in
    any other rule, so that criteria about SGD are not applied to it. `formula` names the threshold
    in figures.
    """

    gain: float
    preconditioner: Tensor | None = None
    weight_decay: float = 0.0
    momentum: float | None = None
    dampening: float = 0.0
    nesterov: bool = False
    operator: Callable[[Tensor], Tensor] | None = None
    formula: str = ""


Rule = Callable[[Mapping[str, Any], Mapping[str, Any]], Limit]
RULES: dict[type[Optimizer], Rule] = {}
# Optimizers that were seen to step otherwise than this class does.
DISOWNED: WeakKeyDictionary[Optimizer, type[Optimizer] | None] = WeakKeyDictionary()


def register_rule(optimizer_class: type[Optimizer], rule: Rule) -> None:
    """Give an optimizer, and its subclasses, a stability threshold.

    `rule(group, state)` gets one parameter's group options and its optimizer state, which is empty
    before its first step, and returns a `Limit`.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise TypeError(f"register_rule takes a subclass of Optimizer, not {optimizer_class!r}")
    RULES[optimizer_class] = rule


def rule_owner(optimizer: Optimizer) -> type[Optimizer] | None:
    """The nearest of the optimizer's classes that has a rule."""
    owner = next((cls for cls in type(optimizer).__mro__ if cls in RULES), None)
    return None if DISOWNED.get(optimizer) is owner else owner


def _sgd(group: Mapping[str, Any], state: Mapping[str, Any]) -> Limit:
    momentum = float(group["momentum"])
    # Without momentum there is no buffer, and PyTorch ignores dampening.
    dampening = float(group["dampening"]) if momentum else 0.0
    damping = 1 + 2 * momentum if group["nesterov"] else 1 - dampening
    divisor = "(η(1 + 2β))" if group["nesterov"] else "(η(1 − d))" if dampening else "η"
    return Limit(
        gain=(1 + momentum) / damping if damping else math.inf,
        weight_decay=float(group["weight_decay"]),
        momentum=momentum,
        dampening=dampening,
        nesterov=bool(group["nesterov"]),
        formula=f"2(1 + β)/{divisor}" if momentum else "2/η",
    )


def _rmsprop(group: Mapping[str, Any], state: Mapping[str, Any]) -> Limit:
    preconditioner = _LEFT_OUT
    if state:
        squares = variance = _widened(state["square_avg"])
        if group["centered"]:
            variance = (squares - _widened(state["grad_avg"]) ** 2).clamp(min=0)
        preconditioner = (variance.sqrt() + group["eps"]).masked_fill(squares == 0, math.inf)
    momentum, decay = float(group["momentum"]), float(group["weight_decay"])
    return Limit(1 + momentum, preconditioner, decay, formula="2(1 + μ)/η" if momentum else "2/η")


def _adam(group: Mapping[str, Any], state: Mapping[str, Any]) -> Limit:
    beta_1, beta_2 = map(float, group["betas"])
    preconditioner = _LEFT_OUT
    # A fused step that the gradient scaler skipped leaves a state with no steps in it.
    if steps := float(state.get("step", 0)):
        squares = _widened(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"])
        root = (squares / (1 - beta_2**steps)).sqrt() + group["eps"]
        preconditioner = ((1 - beta_1**steps) * root).masked_fill(squares == 0, math.inf)
    gain, decay = (1 + beta_1) / (1 - beta_1), float(group["weight_decay"])
    if group["decoupled_weight_decay"]:
        gain *= 1 - float(group["lr"]) * decay / 2
        return Limit(gain, preconditioner, formula="(2 − ηw)(1 + β₁)/(η(1 − β₁))")
    return Limit(gain, preconditioner, decay, formula="2(1 + β₁)/(η(1 − β₁))")


def _muon(group: Mapping[str, Any], state: Mapping[str, Any]) -> Limit:
    beta = float(group["momentum"])
    damping = (1 - beta) * (1 + 2 * beta if group["nesterov"] else 1)
    decay = 1 - float(group["lr"]) * float(group["weight_decay"]) / 2
    gain = decay * (1 + beta) / damping if damping else math.inf
    momentum = state.get("momentum_buffer")
    if momentum is None or not momentum.any():
        return Limit(gain, _LEFT_OUT)
    jacobian = partial(muon.jacobian_product, _widened(momentum).clone(), group)
    formula = f"(2 − ηw)(1 + β)/(η(1 − β){'(1 + 2β)' if group['nesterov'] else ''})"
    return Limit(gain, operator=jacobian, formula=formula)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


_LEFT_OUT = torch.tensor(math.inf)

register_rule(SGD, _sgd)
register_rule(RMSprop, _rmsprop)
register_rule(Muon, _muon)
# AdamW is a subclass of Adam with `decoupled_weight_decay` set.
register_rule(Adam, _adam)
