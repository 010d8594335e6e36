"""Reading and differentiating autograd graphs."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = list[Tensor | None]
_MISSING = re.compile(
    "derivative for|double backward|differentiate twice|no autograd formula", re.I
)


class NoDerivative(ValueError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(
            "The model or loss uses an operation that PyTorch cannot differentiate often enough "
            f"({cause}). Write it in plain tensor operations."
        )


def node_uses(roots: Iterable[Tensor], stop: Collection[Any] = ()) -> Counter[Any]:
    """How many edges lead to each node below the roots, without passing the `stop` nodes."""
    uses = Counter(root.grad_fn for root in roots if root.grad_fn is not None)
    waiting = list(uses)
    while waiting:
        node = waiting.pop()
        if node not in stop:
            for child, _ in node.next_functions:
                if child is not None:
                    uses[child] += 1
                    if uses[child] == 1:
                        waiting.append(child)
    return uses


def pull(
    outputs: Sequence[Tensor | None],
    cotangents: Sequence[Tensor | None],
    inputs: Sequence[Any],
    differentiable: bool = False,
) -> Gradients:
    """Σ cotangentᵀ ∂output/∂input for each input, with None for zero. The graph is kept."""
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents, strict=True)
        if output is not None and cotangent is not None and output.requires_grad
    ]
    if not pairs or not inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    if not differentiable:
        seeds = tuple(seed.detach() for seed in seeds)
    try:
        return list(
            torch.autograd.grad(
                roots, inputs, seeds, True, create_graph=differentiable, allow_unused=True
            )
        )
    except RuntimeError as error:
        if not _MISSING.search(str(error)):
            raise
        raise NoDerivative(str(error).rstrip(".")) from error


def or_zeros(gradients: Gradients, like: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(gradients, like, strict=True)
    return [torch.zeros_like(shape) if gradient is None else gradient for gradient, shape in pairs]


def slopes_of(loss: Tensor, places: Sequence[Tensor]) -> list[Tensor]:
    """∂loss/∂place, differentiable."""
    return or_zeros(pull([loss], [torch.ones_like(loss)], places, True), places)
