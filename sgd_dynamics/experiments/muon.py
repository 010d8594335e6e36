"""Muon for a whole network. PyTorch's own takes matrices only, and so refuses convolutions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.stability.rules import RULES, Limit, register_rule

# The polynomial and the number of steps of Jordan et al. (2024).
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAM_BETAS, _ADAM_EPS = (0.9, 0.999), 1e-8
# An update by Adam has about this root mean square (Liu et al., 2025), so one rate serves both.
_ADAM_SIZE = 0.2


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon on every weight matrix or kernel but the last, and AdamW on the other parameters.

    Muon's step is lr · 0.2 · √max(rows, columns) times the orthogonalized Nesterov momentum. A
    kernel counts as a matrix with a row for each output channel. Weight decay is decoupled.
    """

    def __init__(
        self, parameters: Sequence[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        hidden = [parameter for parameter in parameters if parameter.ndim > 1][:-1]
        if not hidden:
            raise ValueError("--optimizer muon needs a hidden layer. Use --optimizer adamw.")
        others = [p for p in parameters if all(p is not matrix for matrix in hidden)]
        groups = [{"params": hidden, "use_muon": True}, {"params": others, "use_muon": False}]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if group["use_muon"]:
                    direction = _muon(gradient, state, group["momentum"])
                else:
                    direction = _adam(gradient, state)
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(direction, alpha=group["lr"])


def _rule(group: Mapping[str, Any], state: Mapping[str, Any]) -> Limit:
    """Each group's stability limit is that of PyTorch's optimizer with these options."""
    if group["use_muon"]:
        muon = {"nesterov": True, "adjust_lr_fn": "match_rms_adamw", "eps": 1e-7}
        iteration = {"ns_coefficients": _COEFFICIENTS, "ns_steps": _ITERATIONS}
        return RULES[torch.optim.Muon]({**group, **muon, **iteration}, state)
    adam = {"betas": _ADAM_BETAS, "eps": _ADAM_EPS, "amsgrad": False}
    return RULES[torch.optim.Adam]({**group, **adam, "decoupled_weight_decay": True}, state)


register_rule(MuonWithAdamW, _rule)


def _muon(gradient: Tensor, state: dict[str, Any], momentum: float) -> Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
    matrix = gradient.lerp(average, momentum).flatten(1)
    size = _ADAM_SIZE * math.sqrt(max(matrix.shape))
    return size * _orthogonalized(matrix).reshape(gradient.shape)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Newton–Schulz steps, which keep the singular vectors and bring the values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


def _adam(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(gradient))
        state["exp_avg_sq"] = torch.zeros_like(gradient)
    state["step"] += 1
    first, second = _ADAM_BETAS
    mean = state["exp_avg"].lerp_(gradient, 1 - first) / (1 - first ** state["step"])
    square = state["exp_avg_sq"].lerp_(gradient**2, 1 - second) / (1 - second ** state["step"])
    return mean / (square.sqrt() + _ADAM_EPS)
