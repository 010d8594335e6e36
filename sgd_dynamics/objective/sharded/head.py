"""The loss as a function of the model's output alone, which autograd can differentiate twice."""

from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.chunking.heads import Heads
from sgd_dynamics.objective.chunking.likelihood import may_be_probabilities
from sgd_dynamics.objective.model.calling import Program


def detached_heads(program: Program, output: Tensor, target: Any) -> Heads:
    """Log-probabilities are their own logits, so a slope in these is also one in the output."""
    output = output.detach().requires_grad_()
    return Heads([output], program.loss(output, target), (), {})


def bends(program: Program, output: Any, target: Any) -> bool:
    """Whether the Fisher matrix is taken in this output, as it is not in probabilities."""
    if program.loss_fn is None or not isinstance(output, Tensor) or may_be_probabilities(output):
        return False
    (product,) = detached_heads(program, output, target).curvature([torch.rand_like(output)])
    return bool(product.any())
