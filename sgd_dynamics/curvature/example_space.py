"""Top eigenpairs of GᵀG/n from the n × n matrix GGᵀ/n, where row z of G is g_z."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.linalg import Eigenpairs, FunctionOperator, top_eigenpairs
from sgd_dynamics.objective import Objective


class RootWeights:
    """R (n, n), such that a second moment of the gradients is GᵀRᵀRG/n. It acts on (n,) or (n, m).

    It weighs each example by the root of its importance, after taking out the mean if `centred`.
    """

    def __init__(self, objective: Objective, centred: bool) -> None:
        importance = objective.chunks.importance
        ones = torch.ones(objective.n, dtype=objective.dtype, device=objective.device)
        self._roots, self._centred = ones if importance is None else importance.sqrt(), centred

    def times(self, block: Tensor) -> Tensor:
        return self._centre(self._scale(block))

    def transposed_times(self, block: Tensor) -> Tensor:
        return self._scale(self._centre(block))

    def _scale(self, block: Tensor) -> Tensor:
        return block * self._roots.view(-1, *[1] * (block.dim() - 1))

    def _centre(self, block: Tensor) -> Tensor:
        if not self._centred:
            return block
        mean = self._scale(block).sum(0, keepdim=True) / self._roots.square().sum()
        return block - self._scale(mean)


def top_from_gram(
    objective: Objective, centred: bool, k: int, start: Eigenpairs | Tensor | None, **options: Any
) -> Eigenpairs | None:
    """None where the Gram matrix does not pay, or its rank is too low to give k vectors."""
    matrix = objective.gram() if k < min(objective.n - 1, objective.dim) else None
    if matrix is None:
        return None

    roots = RootWeights(objective, centred)

    def product(block: Tensor) -> Tensor:
        return roots.times(matrix @ roots.transposed_times(block)) / objective.n

    gram = FunctionOperator(product, objective.n, matrix)
    if start is not None:
        vectors = start.vectors if isinstance(start, Eigenpairs) else start
        start = roots.times(objective.slopes(vectors.reshape(len(vectors), -1).sum(1)))
    pairs = top_eigenpairs(gram, k, start=start, **options)
    if not pairs.values[-1] > 1e-3 * pairs.values[0]:
        return None
    vectors = (
        objective.gradient(roots.transposed_times(pairs.vectors)) * (gram.dim / pairs.values).sqrt()
    )
    errors = gram @ pairs.vectors - pairs.vectors * pairs.values
    residuals = ((errors * (gram @ errors)).sum(0).clamp(min=0) / pairs.values).sqrt()
    return replace(pairs, vectors=vectors, residuals=residuals)
