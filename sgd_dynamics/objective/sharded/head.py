"""The loss as a function of the model's output alone, which autograd can differentiate twice."""

from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.autograd import or_zeros, pull
from sgd_dynamics.objective.chunking.likelihood import class_axis, normalization_curvature
from sgd_dynamics.objective.model.calling import Program


class Head:
    """What `curvature_root` needs of a graph."""

    def __init__(self, program: Program, output: Tensor, target: Any) -> None:
        self.heads, self._axis = [output.detach().requires_grad_()], class_axis(output)
        loss = program.loss(self.heads[0], target)
        self._slopes = or_zeros(pull([loss], [torch.ones_like(loss)], self.heads, True), self.heads)

    @classmethod
    def bends(cls, program: Program, output: Any, target: Any) -> bool:
        """Whether the Fisher matrix is taken in this output, as it is not in probabilities."""
        if program.loss_fn is None or not isinstance(output, Tensor):
            return False
        if output.min() >= 0 and output.max() <= 1:
            return False
        (product,) = cls(program, output, target).loss_curvature([torch.rand_like(output)])
        return bool(product.any())

    def loss_curvature(self, directions: list[Tensor]) -> list[Tensor]:
        (product,) = or_zeros(pull(self._slopes, directions, self.heads), self.heads)
        if self._axis is None:
            return [product]
        more = normalization_curvature(self.heads[0], self._axis, self._slopes[0], directions[0])
        return [product + more]
